site_name: asyncrl
site_description: Reinforcement learning as fast as one machine allows
hooks: [docs/site_pages.py]
exclude_docs: "*.py"
use_directory_urls: false # so that the site also opens from the disk
watch: [README.md, CHANGELOG.md]

# With --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: /source/

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_if_no_docstring: true
            show_signature_annotations: true
            separate_signature: true
            merge_init_into_class: true
            members_order: source
            filters: ["!^_"]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}} # the anchors that GitHub makes

nav:
  - Home: index.md
  - Using it:
      - commands.md
      - python.md
      - notebooks.md
      - envs.md
      - tensor-envs.md
      - runs.md
      - experiments.md
      - search.md
      - hub.md
      - export.md
      - speed.md
      - troubleshooting.md
      - install.md
  - Algorithms: [algorithms.md, sac.md, q-learning.md, replay.md, budget.md]
  - Going further: [many-agents.md, ranks.md, extending.md, extensions.md, faults.md]
  - Migrating: [migrating.md, sample-factory.md, changelog.md]
  - Reference: [settings.md, api.md, glossary.md, results.md, performance.md]
  - Development: [architecture.md, contributing.md]

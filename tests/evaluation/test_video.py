"""A video replaces an earlier file only if ffmpeg ended well."""

from contextlib import closing
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest

from asyncrl.core.errors import RunError
from asyncrl.evaluation.video import Video


def record(name):
    with closing(Video(Path(name))) as video:
        for shade in range(10):
            video.show(np.full((201, 301, 3), 20 * shade, np.uint8), 12.5)


@pytest.mark.parametrize("name", ["out.mp4", "out.gif"])
@pytest.mark.parametrize(
    ("ffmpeg", "cause"),
    [
        ("cat > /dev/null; echo No space left >&2; exit 1", "status 1. No space left"),
        ("cat > /dev/null; kill -9 $$", "status -9"),
        ("echo Unknown encoder >&2; exit 8", "status 8. Unknown encoder"),
    ],
    ids=["late", "killed", "early"],
)
def test_a_failure_of_ffmpeg_is_reported_and_the_earlier_video_stays(name, ffmpeg, cause, monkeypatch):
    record(name)
    assert imageio_ffmpeg.count_frames_and_secs(name)[0] == 10
    good, broken = Path(name).read_bytes(), Path("ffmpeg").absolute()
    broken.write_text(f"#!/bin/sh\n{ffmpeg}\n")
    broken.chmod(0o755)
    monkeypatch.setenv("IMAGEIO_FFMPEG_EXE", str(broken))
    with pytest.raises(RunError, match=cause):
        record(name)
    assert Path(name).read_bytes() == good
    assert sorted(path.name for path in Path().iterdir()) == ["ffmpeg", name]

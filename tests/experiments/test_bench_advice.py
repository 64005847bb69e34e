import pytest
from helpers import make_config

from asyncrl.experiments.bench.bottleneck import _advice


@pytest.mark.parametrize(("stage", "advised"), [({"gamma": 0.9}, True), ({"batch_size": 1024}, False)])
def test_a_larger_batch_is_advised_unless_the_schedule_grows_it(stage, advised):
    config = make_config(batch_size=256, schedule=((1000, stage),))
    assert ("--batch_size 512" in _advice("learner", config, idle=False)) == advised

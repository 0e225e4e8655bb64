import pytest
from tiny_models import write_tiny_checkpoint


@pytest.fixture
def sharded_checkpoint(tmp_path):
    return write_tiny_checkpoint(tmp_path / "model", max_shard_size="100KB")

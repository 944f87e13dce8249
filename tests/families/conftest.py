import pytest
import torch


@pytest.fixture(autouse=True)
def particles_are_mapped(monkeypatch):
    """What torch cannot map runs in a slow loop, without a word. No family may need that."""
    vmap = torch.func.vmap

    def strict(*args, **options):
        def call(*inputs):
            try:
                return vmap(*args, **options)(*inputs)
            except RuntimeError as error:
                pytest.fail(f"vmap failed: {error}")

        return call

    monkeypatch.setattr(torch.func, "vmap", strict)

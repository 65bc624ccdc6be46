"""A step that runs out of a GPU's memory is taken again in smaller parts."""

import pytest
import torch
from torch import nn

import dpkfc
from tests.oracle import cross_entropy


class Scarce(nn.Linear):
    """Raises what CUDA's allocator would, past `room` rows."""

    room = 10**6

    def forward(self, x):
        if len(x) > self.room:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return super().forward(x)


def trained(room, **options):
    torch.manual_seed(0)
    model, x, y = Scarce(6, 3), torch.randn(200, 6), torch.randint(3, (200,))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    sizes = {"dataset_size": 200, "batch_size": 100, "epochs": 2} | options
    private = dpkfc.make_private(
        model, optimizer, cross_entropy, clip=1, noise_multiplier=1, seed=0, **sizes
    )
    model.room = room
    for batch in private.batches():
        private.step(x[batch], y[batch])
    return private


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"preconditioner": dpkfc.Kfac(dpkfc.PinkNoise((6,)))},
        {"users": torch.arange(200) // 4, "rows_per_user": 4, "batch_size": 25},
    ],
    ids=["dp_sgd", "kfac", "users"],
)
def test_the_physical_batch_is_halved_and_no_step_is_lost(options):
    with pytest.warns(UserWarning, match="memory ran out.*physical_batch_size=") as warned:
        scarce = trained(20, **options)
    ample = trained(10**6, **options)
    assert 10 <= scarce.physical_batch_size <= 20
    assert len([x for x in warned if "ran out" in str(x.message)]) <= 8
    assert (scarce.steps_taken, scarce.epsilon()) == (ample.steps_taken, ample.epsilon())
    torch.testing.assert_close(
        scarce.model.state_dict(), ample.model.state_dict(), rtol=1e-4, atol=1e-5
    )


@pytest.mark.filterwarnings("ignore:the GPU's memory")
def test_an_example_that_never_fits_raises():
    with pytest.raises(torch.OutOfMemoryError):
        trained(0)

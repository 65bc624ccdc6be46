"""A T5 that reads a document's words and where they stand, as VT5 does without its images."""

from typing import Annotated, Any

import torch
from torch import Tensor, nn

from dpkfc.data import Data
from dpkfc.errors import UsageError
from dpkfc.pretrained import model_from_hub
from dpkfc.registry import models, option

_WAVES = 8  # frequencies at which each edge of a box is encoded


class LayoutT5(nn.Module):
    """Adds a learnt code of each word's box to its tokens' embeddings. It starts as plain T5."""

    def __init__(self, t5: Any) -> None:
        super().__init__()
        self.t5, self.layout = t5, nn.Linear(4 * 2 * _WAVES, t5.config.d_model, bias=False)
        nn.init.zeros_(self.layout.weight)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, boxes: Tensor, decoder_input_ids: Tensor
    ) -> Any:
        read = self._read(input_ids, attention_mask, boxes)
        return self.t5(**read, decoder_input_ids=decoder_input_ids, use_cache=False)

    def answer(
        self, input_ids: Tensor, attention_mask: Tensor, boxes: Tensor, decoder_input_ids: Tensor
    ) -> Tensor:
        """Decode greedily. Of `decoder_input_ids` it reads only the length."""
        read, most = self._read(input_ids, attention_mask, boxes), decoder_input_ids.shape[1]
        return self.t5.generate(**read, max_new_tokens=most, num_beams=1, do_sample=False)

    def get_classifier(self) -> nn.Module:
        """Return the one new layer, which trains beside any adapters."""
        return self.layout

    def _read(self, ids: Tensor, mask: Tensor, boxes: Tensor) -> dict[str, Tensor]:
        angles = boxes[..., None] * torch.pi * 2 ** torch.arange(_WAVES, device=boxes.device)
        places = self.layout(torch.cat([angles.sin(), angles.cos()], -1).flatten(2))
        return {"inputs_embeds": self.t5.shared(ids) + places, "attention_mask": mask}


@models.register("t5")
def t5(
    data: Data,
    *,
    source: Annotated[str, option("a T5's name on the hub, or its folder")] = "google/flan-t5-base",
) -> nn.Module:
    """Build a pretrained T5 that answers questions about documents."""
    if data.questions is None:
        raise UsageError("model=t5 answers questions about documents. Use it with dataset=docvqa.")
    plain = model_from_hub("T5ForConditionalGeneration", source, dtype=torch.float32)
    return LayoutT5(plain).train()

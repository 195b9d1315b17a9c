"""A micro-batch's images on the device: how their features enter the text model, and how their gradient leaves it."""

import torch
from torch import Tensor

from macft.backends.torch.arrays import to_host, upload
from macft.data.batching.image_inputs import ImageInputs


class DeviceImages:
    """Holds the features of `ImageInputs` as a float32 leaf, so that a gradient from several blocks is summed so."""

    def __init__(self, inputs: ImageInputs, num_tokens: int, device: torch.device) -> None:
        self._inputs = inputs
        self._rows = upload(inputs.rows, device).long()
        self._is_image = torch.zeros((1, num_tokens), dtype=torch.bool, device=device)
        self._is_image[0, upload(inputs.positions, device)] = True
        self.features = upload(inputs.features, device).requires_grad_(inputs.needs_gradient)

    def with_features(self, embedding_rows: Tensor) -> Tensor:
        """Returns the rows of `embed_tokens`, (rows, hidden_size), with the features in their places."""
        return embedding_rows.index_copy(0, self._rows, self.features[:, 0].to(embedding_rows.dtype))

    def deepstack_arguments(self) -> dict[str, object]:
        """Returns the arguments with which transformers' text model adds the deepstack features, if there are any."""
        deepstack = [self.features[:, layer] for layer in range(1, self.features.shape[1])]
        if not deepstack:
            return {}
        return {"visual_pos_masks": self._is_image, "deepstack_visual_embeds": deepstack}

    def hand_back_gradient(self) -> None:
        """Gives the tower whatever gradient the backward pass has left on the features."""
        if self.features.grad is not None:
            self._inputs.add_gradient(to_host(self.features.grad))
            self.features.grad = None

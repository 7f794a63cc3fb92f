"""A request with an image, for the model types whose images lockstep can follow."""

from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import IMAGE_PROCESSOR_NAME, PROCESSOR_NAME

from ...models.architectures import IMAGE_SIZE, Architecture
from .requests import Image, Request


def has_processor(folder: Path) -> bool:
    return any((folder / file).exists() for file in (PROCESSOR_NAME, IMAGE_PROCESSOR_NAME))


def with_image(
    text: Request, folder: Path, architecture: Architecture, seed: int = 0, **options: Any
) -> Request:
    """Put an image in the middle of `text`, if the folder has a processor that can.

    `options` are for the processor. An engine would not be given them.
    """
    if not (architecture.image_prompt and has_processor(folder)):
        return text
    processor = transformers.AutoProcessor.from_pretrained(folder, trust_remote_code=False)
    return insert_image(
        text, processor, architecture.image_prompt, seed, architecture.image_size, **options
    )


def insert_image(
    text: Request,
    processor: Any,
    prompt: str,
    seed: int,
    size: tuple[int, int] = IMAGE_SIZE,
    **options: Any,
) -> Request:
    random = torch.Generator().manual_seed(seed)
    pixels = torch.randint(256, (*size, 3), generator=random, dtype=torch.uint8).numpy()
    inputs = dict(processor(text=[prompt], images=[pixels], return_tensors="np", **options))
    middle = len(text.tokens) // 2

    def around(tokens: list[int]) -> list[int]:
        return [*text.tokens[:middle], *tokens, *text.tokens[middle:]]

    # Some processors' `image_token_id` is that of the placeholder, and not that of each patch.
    token = getattr(processor.tokenizer, "image_token_id", processor.image_token_id)
    placeholder = processor.tokenizer.encode(prompt, add_special_tokens=False)
    tokens = around(inputs.pop("input_ids")[0].tolist())
    arrays = {k: v for k, v in inputs.items() if k in processor.image_processor.model_input_names}
    masks = [key for key in inputs if key.endswith("token_type_ids")]
    return Request(tokens, Image(pixels, around(placeholder), token, arrays, masks))

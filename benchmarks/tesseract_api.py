"""The wire benchmark's multiplication, as tesseract-core serves it."""

from pydantic import BaseModel
from tesseract_core.runtime import Array, Float32


class InputSchema(BaseModel):
    x: Array[(None, None), Float32]
    out_grad: Array[(None, None), Float32]


class OutputSchema(BaseModel):
    product: Array[(None, None), Float32]


def apply(inputs: InputSchema) -> OutputSchema:
    return OutputSchema(product=inputs.x * inputs.out_grad)

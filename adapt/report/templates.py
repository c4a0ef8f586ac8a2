"""Rendering of the HTML templates in this directory."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image


def render_template(name: str, **values: Any) -> str:
    """Return the template `name` rendered with `values`, which are escaped."""
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("html"))
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return environment.get_template(name).render(values)


def encode_jpeg_uri(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=88)
    return encode_data_uri("jpeg", buffer.getvalue())


def encode_data_uri(image_subtype: str, data: bytes) -> str:
    return f"data:image/{image_subtype};base64,{base64.b64encode(data).decode()}"

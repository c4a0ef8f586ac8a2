"""Rendering of the HTML templates in this directory, and output of single pages."""

import base64
import io
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from adapt.utils.file_io import open_atomic
from adapt.utils.output_files import check_replaceable, has_prefix


def render_template(name: str, **values: Any) -> str:
    """Return the template `name` rendered with `values`, which are escaped."""
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("html"))
    environment = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True)
    return environment.get_template(name).render(values)


def check_page(path: Path, command: str) -> None:
    """Raise `InputError` if `path` exists and is not a page that `command` wrote."""
    check_replaceable([path], command, [path] if has_prefix(path, _get_signature(command)) else [])


def write_page(path: Path, command: str, html: str) -> None:
    """Write `html`, after the signature by which `check_page` recognizes it."""
    check_page(path, command)
    with open_atomic(path) as stream:
        stream.write(_get_signature(command) + html.encode(errors="replace"))


def _get_signature(command: str) -> bytes:
    return f"<!-- adapt {command} -->".encode()


def encode_jpeg_uri(image: Image.Image) -> str:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=88)
    return encode_data_uri("jpeg", buffer.getvalue())


def encode_data_uri(image_subtype: str, data: bytes) -> str:
    return f"data:image/{image_subtype};base64,{base64.b64encode(data).decode()}"

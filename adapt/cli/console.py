"""Console logging for commands, and conversion of expected errors to one-line messages."""

import io
import logging
import sys
import warnings
from argparse import Namespace
from collections.abc import Callable

from adapt.errors import InputError
from adapt.utils.allocator import configure_malloc

INSTALL_HINTS = {
    "detectron2": "`conda install -c conda-forge detectron2`, or `make env` in a clone of ADAPT",
    **dict.fromkeys(("onnx", "onnxscript", "onnxruntime"), "`pip install '.[onnx]'` in a clone"),
    **{name: f"`pip install '.[{name}]'` in a clone" for name in ("wandb", "mlflow")},
    "transformers": "`pip install '.[bench]'` in a clone",
}


def run_with_error_handling(
    command: Callable[[Namespace], None], args: Namespace, is_quiet: bool = False
) -> None:
    """Call `command(args)`, and exit without a traceback on input, I/O, memory or import errors.

    If `is_quiet`, only errors are logged to the console.
    """
    configure_malloc()
    warnings.filterwarnings("ignore", "`torch.jit.script`")  # Detectron2 calls it on import
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may be unable to encode a class name
        sys.stdout.reconfigure(errors="backslashreplace")
    logger, handler = logging.getLogger("adapt"), logging.StreamHandler()
    handler.setLevel(logging.ERROR if is_quiet else logging.INFO)
    logger.setLevel(logging.DEBUG)
    # Replace the handlers instead of appending, because `launch` nests calls of this function.
    previous_handlers, logger.handlers = logger.handlers, [handler]
    try:
        command(args)
    except (InputError, FloatingPointError, OSError) as error:
        sys.exit(f"adapt: {error}")
    except ModuleNotFoundError as error:
        if (package := (error.name or "").split(".")[0]) not in INSTALL_HINTS:
            raise
        sys.exit(f"adapt: {package} is not installed; install it with {INSTALL_HINTS[package]}")
    except RuntimeError as error:
        # Not every command imports PyTorch.
        if not isinstance(error, getattr(sys.modules.get("torch"), "OutOfMemoryError", ())):
            raise
        sys.exit(f"adapt: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        logger.handlers = previous_handlers

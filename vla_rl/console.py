"""Progress and warnings go to stderr."""

import logging


def log_to_stderr(is_main: bool, replace: bool = True) -> None:
    """Without `replace`, a program that has set up its own logging keeps it."""
    logger = logging.getLogger("vla_rl")
    if replace or not logger.hasHandlers():
        logger.handlers, logger.propagate = [logging.StreamHandler()], False
        logger.setLevel(logging.INFO if is_main else logging.WARNING)
    # transformers imports torchao wherever it is installed, and torch then warns of torchao's own code.
    logging.getLogger("torch.utils._pytree").addFilter(_is_not_about_torchao)


def _is_not_about_torchao(record: logging.LogRecord) -> bool:
    return "register_constant" not in record.getMessage()

"""Keeps this released import path working. The code is in `recipes/common/`."""

from trainer_app.recipes.common.checks import check_count, check_flag, check_number, import_extra

__all__ = ["check_count", "check_flag", "check_number", "import_extra"]

"""timm's real schedulers, without the rest of timm, which needs torchvision. The Makefile installs it apart."""

import importlib
import sys
import types
from pathlib import Path

sys.modules["timm"] = types.ModuleType("timm")
sys.modules["timm"].__path__ = [str(Path(sys.prefix, "vision", "timm"))]
try:
    CosineLRScheduler = importlib.import_module("timm.scheduler").CosineLRScheduler
finally:
    del sys.modules["timm"]  # transformers would take it for the whole package

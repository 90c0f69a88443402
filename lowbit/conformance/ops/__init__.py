"""The cases and bounds of the built-in ops. Every module here is imported, so a new one needs no listing."""

import importlib
import pkgutil

from lowbit.conformance.op import OPS, register_cases

__all__ = ["OPS", "register_cases"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
for _name in sorted(OPS):  # the order of reports, which would otherwise depend on which module imports which
    OPS[_name] = OPS.pop(_name)

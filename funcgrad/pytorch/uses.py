"""The methods of which one is called before a model, an optimizer or the like is changed."""

from funcgrad.pytorch.registry import TorchName
from funcgrad.pytorch.training import MODULE_CALL

_PURPOSE = "putting back the models that an audited function uses"
_MODULE = (
    *("__getattr__", "__setattr__", "__delattr__", "add_module", "register_buffer"),
    *("named_modules", "named_children", "state_dict", "load_state_dict", "register_forward_hook"),
)
_HELPERS = (
    "optim.Optimizer.zero_grad",
    "optim.Optimizer.load_state_dict",
    "optim.Optimizer.add_param_group",
    "optim.lr_scheduler.LRScheduler.step",
    "amp.GradScaler.scale",
    "utils.data.DataLoader.__iter__",
)

MODULE_USES = [TorchName(f"torch.nn.Module.{name}", needed_for=_PURPOSE) for name in _MODULE]
MODULE_USES.append(MODULE_CALL)
HELPER_USES = [TorchName(f"torch.{name}", needed_for=_PURPOSE) for name in _HELPERS]

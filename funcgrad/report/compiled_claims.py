"""The words for the causes `compiled` and `kernel`: a sentence, then perhaps a remedy."""

_UNCOMPILED = "Leave that code uncompiled, with torch.compiler.disable, and report it to PyTorch."

CLAIMS: dict[str, tuple[str, ...]] = {
    "compiled forward": (
        "in {route}, the compiled forward pass of {region} gives other values than its code does "
        "eagerly.",
        _UNCOMPILED,
    ),
    "compiled backward": (
        "in {route}, the compiled backward pass of {region} gives other gradients than its code "
        "does eagerly.",
        _UNCOMPILED,
    ),
    "compiled differs": (
        "in {route}, {region} gives other gradients compiled than eagerly.",
        _UNCOMPILED,
    ),
    "compiled nonfinite": (
        "the gradient of {route} is finite when {region} runs eagerly, and not when compiled.",
        _UNCOMPILED,
    ),
    "compiled noise": (
        "the gradient of {route} is far more accurate when {region} runs eagerly than when it is "
        "compiled.",
        _UNCOMPILED,
    ),
    "stale": (
        "Compiled afresh it is right, so what runs was compiled before something changed.",
        "Call torch.compiler.reset() after changing hooks, code or settings. If that does not "
        "help, empty Inductor's cache directory.",
    ),
    "dynamo": (
        "The stage is Dynamo: backend='eager' shows it too.",
        "Look for code that acts otherwise while it is traced, such as a branch on is_compiling(), "
        "a side effect or a hook. Keep it out with torch.compiler.disable.",
    ),
    "aot autograd": (
        "The stage is AOTAutograd: backend='aot_eager' shows it, and backend='eager' does not.",
        "If that code calls a custom op, test its mutates_args and its fake kernel with "
        "torch.library.opcheck. If not, keep it out with torch.compiler.disable, and report it.",
    ),
    "backend": (
        "The stage is the backend {backend!r}: with backend='aot_eager' it is right.",
        "Use another backend, or keep that code out with torch.compiler.disable, and report it.",
    ),
    "decomposition": ("Its decomposition of {ops:list} is enough to show it.",),
    "decompositions": ("Its decompositions are enough to show it.",),
    "generated code": (
        "The stage is the backend {backend!r}: its graph is right, but the kernel generated from "
        "it gives a result of {name} that is off by {error:.1e}, where rounding explains "
        "{allowed:.1e}.",
    ),
    "option": ("With the option {option} it is right.", "Compile with options={option}."),
    "added ops": ("That takes {added:list} out of the graph.",),
    "compiled draws": (
        "in {route}, the compiler draws other random numbers than eager code does.",
        "Compare with the randomness off: allow=['randomness']. Different masks alone are no bug "
        "in training.",
    ),
    "fallback_random": (
        "With Inductor's option fallback_random it draws the same ones.",
        "To compare, compile with options={{'fallback_random': True}}, or pass "
        "allow=['randomness']. Different masks alone are no bug in training.",
    ),
    "wrong op": (
        "in {route}, {name} in {dtype} on {device} is off by {error:.1e} from its float64 result "
        "on the same inputs, where rounding explains {allowed:.1e}. With that put right, a "
        "parameter's gradient changes by {moved:.1e}.",
        "Avoid that kernel: try another dtype, a contiguous input, another formula or another "
        "release of PyTorch, and report it to those who maintain it.",
    ),
}

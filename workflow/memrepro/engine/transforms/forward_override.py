"""The helper with which the printed lines override a module's `forward`."""

# A wrapper cannot be pickled, and one that could would not load without the pasted lines or with
# `weights_only`. pickle and copy look up `__getstate__` on the instance, which can thus omit it.
SET_FORWARD = """\
    def set_forward(module, forward):
        def get_state():  # a saved or copied model has the original forward
            state = type(module).__getstate__(module)
            return {k: v for k, v in state.items() if k not in ("forward", "__getstate__")} | kept

        kept = {k: v for k, v in vars(module).items() if k == "forward"}
        vars(module).setdefault("__getstate__", get_state)
        forward.__wrapped__ = module.forward  # keeps the signature
        module.forward = forward
"""

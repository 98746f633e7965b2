"""What `step_in_backward` says when it cannot give the plain loop's weights."""

from triton_ops._runtime.torch_compat import KEEP_SAVED_BUFFERS

SCALER = (
    "step_in_backward cannot work with a GradScaler, which finds an overflow only after the "
    "updates; train in bfloat16 with no scaler, or call remove()"
)
CLIPPING = (
    "step_in_backward cannot clip by max_grad_norm in one pass, since the norm needs every "
    "gradient before the first update; pass passes=2 and call handle.backward(loss), or set "
    "max_grad_norm=None and clip by max_tensor_norm"
)
NOT_MEASURED = (
    "step_in_backward saves no memory here: with max_grad_norm every gradient waits for step(), "
    "unless handle.backward(loss) has found the norm first. That cannot be done with reentrant "
    "or selective checkpoints, with an FSDP2 module that is called twice, or with a compiled graph "
    f"that reuses its buffers (set {KEEP_SAVED_BUFFERS} before compiling); "
    "max_tensor_norm works with all of these"
)
DIFFERENTIABLE = "step_in_backward cannot be differentiable; use the plain loop"
SECOND_GRADIENT = (
    "step_in_backward: a parameter got a second gradient before optimizer.step(), and the first "
    "has already been applied. Run every backward pass but the last inside "
    "`with handle.accumulate():`, and a pass that must not train this model inside "
    "`with handle.paused():`. If a trainer runs the loop with gradient_accumulation_steps "
    "(accumulate_grad_batches in Lightning), use the callback from triton_ops.integrations in "
    "place of the handle. If the model has reentrant checkpoints from another library, use "
    "PyTorch's"
)
STEP_WHILE_PAUSED = (
    "step_in_backward: optimizer.step() inside `with handle.paused():` would lose the gradients "
    "from before the block; call it outside"
)
GRADIENTS_CHANGED = (
    "step_in_backward: gradients were clipped, scaled or replaced between backward() and step(). "
    "That had no effect, since the backward pass had already applied and freed them, and a norm "
    "taken there is wrong too. Turn the clipping off (max_grad_norm=0 in Hugging Face's Trainer, "
    "gradient_clip_val=None in Lightning) and give the optimizer max_tensor_norm or max_grad_norm, "
    "edit gradients in a hook on each parameter, or call handle.remove() to use the plain loop"
)
HYPERPARAMETERS_CHANGED = (
    "step_in_backward: {names} changed between backward() and step(), but the backward pass had "
    "already made its updates; set hyperparameters before backward(), and call scheduler.step() "
    "after optimizer.step()"
)
NO_STEP = (
    "step_in_backward: gradients were cleared with no optimizer.step(), but the backward pass had "
    "already updated {count} parameters, and that cannot be undone. Run a pass that must not "
    "train this model inside `with handle.paused():`, and skip a bad batch before backward()"
)
INTERRUPTED = (
    "step_in_backward: a backward pass raised after it had updated {count} parameters, and that "
    "cannot be undone. Training can go on; to drop that batch entirely, reload the model's and the "
    "optimizer's checkpoints"
)
NOTHING_SAVED = (
    "step_in_backward saves little memory here: most parameters had to wait for step(), since "
    "something might still have read them. Drop retain_graph=True, and any tensors that share the "
    "weights' memory, such as a state_dict() that is still held"
)

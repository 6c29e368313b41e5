"""Rewrites a traced convolutional network for inference on a CPU.

Per-channel scales and shifts, such as batch normalization, are folded into the preceding convolution, which TensorFlow
can then fuse with its activation. Wide convolutions use Winograd's algorithm or bfloat16. The rewrite works on graph
operations, so it applies to any Keras version and to custom layers. The new graph reads the model's own variables on
every call, and never writes them.
"""

from typing import Any, Dict, List, Optional, Set, Tuple

import tensorflow as tf

from pgdl_gan.portable.inference import winograd

_CONVOLUTIONS = ("Conv2D", "DepthwiseConv2dNative")
_BFLOAT16_PASS_THROUGH = ("AddV2", "BiasAdd", "ConcatV2", "Identity", "LeakyRelu", "MaxPool", "Pad", "Relu", "Relu6")
"""Operations that stay in bfloat16 when they follow a bfloat16 convolution."""


def is_optimizable(function: Any) -> bool:
    """Return whether the concrete `function` has a convolution, one output, no side effects and no nested functions."""
    operations = function.graph.get_operations()
    return (
        isinstance(function.structured_outputs, tf.Tensor)
        and any(map(_is_convolution, operations))
        and not any(operation.op_def.is_stateful and operation.type != "ReadVariableOp" for operation in operations)
        and not any("func" in attribute.type for operation in operations for attribute in operation.op_def.attr)
    )


def optimize_function(function: Any, use_bfloat16: bool = False) -> Any:
    """Return a concrete function that computes the same as the optimizable `function`, up to rounding."""
    rewrite = tf.function(lambda x: _GraphRewriter(function, use_bfloat16).emit_graph(x), autograph=False)
    return rewrite.get_concrete_function(tf.TensorSpec(function.inputs[0].shape, function.inputs[0].dtype))


def _is_convolution(operation: Any) -> bool:
    return (
        operation.type in _CONVOLUTIONS
        and operation.get_attr("data_format") == b"NHWC"
        and operation.outputs[0].dtype == tf.float32
        and operation.inputs[0].shape.rank == 4
        and operation.inputs[1].shape.is_fully_defined()
    )


def _suits_winograd(operation: Any) -> bool:
    return (
        operation.type == "Conv2D"
        and operation.get_attr("padding") == b"SAME"
        and operation.get_attr("strides") == operation.get_attr("dilations") == [1, 1, 1, 1]
        and winograd.is_profitable(*(tensor.shape.as_list() for tensor in operation.inputs))
    )


class _GraphRewriter:
    """Emits the operations of a concrete function into the graph that is being traced."""

    def __init__(self, function: Any, use_bfloat16: bool) -> None:
        self.function, self.use_bfloat16 = function, use_bfloat16
        self.tensors: Dict[str, Any] = {}
        """The new tensor for each name in the original graph."""
        self.input_dependent: Set[str] = {function.inputs[0].name}

    def emit_graph(self, x: Any) -> Any:
        """Emit the whole function, applied to `x`, and return its output."""
        self.tensors[self.function.inputs[0].name] = x
        for external, placeholder in self.function.graph.captures:
            self.tensors[placeholder.name] = x.graph.capture(external)
        # A convolution needs the weights of the operations after it, so all input-independent operations come first.
        deferred = []
        for operation in self.function.graph.get_operations():
            if any(tensor.name in self.input_dependent for tensor in operation.inputs):
                self.input_dependent.update(tensor.name for tensor in operation.outputs)
                deferred.append(operation)
            elif operation.outputs and operation.type != "Placeholder":
                self._copy_operation(operation)
        folded: Set[Any] = set()
        for operation in deferred:
            if _is_convolution(operation):
                folded.update(self._emit_convolution(operation))
            elif operation not in folded:
                self._copy_operation(operation)
        return self._get_tensor(self.function.outputs[0])

    def _get_tensor(self, original: Any, as_bfloat16: bool = False) -> Any:
        tensor = self.tensors[original.name]
        if original.dtype != tf.float32:
            return tensor
        return tf.cast(tensor, tf.bfloat16 if as_bfloat16 else tf.float32)

    def _copy_operation(self, operation: Any) -> None:
        as_bfloat16 = (
            operation.type in _BFLOAT16_PASS_THROUGH
            and operation.outputs[0].dtype == tf.float32
            and any(self.tensors[tensor.name].dtype == tf.bfloat16 for tensor in operation.inputs)
        )
        outputs = _create_operation(operation, [self._get_tensor(x, as_bfloat16) for x in operation.inputs])
        self.tensors.update(zip((original.name for original in operation.outputs), outputs))

    def _find_affine_consumer(self, tensor: Any) -> Optional[Tuple[Any, Any]]:
        """Return the only consumer of `tensor` and its operand, if it scales or shifts each channel by a weight."""
        consumers = tensor.consumers()
        if len(consumers) != 1 or consumers[0].type not in ("AddV2", "BiasAdd", "Mul"):
            return None
        consumer = consumers[0]
        operand = consumer.inputs[int(consumer.inputs[0].name == tensor.name)]
        is_per_channel = (
            operand.name not in self.input_dependent
            and operand.shape.is_fully_defined()
            and operand.shape.rank <= 4
            and set(operand.shape.as_list()[:-1]) <= {1}
            and operand.shape.num_elements() in (1, tensor.shape[-1])
            and (consumer.type != "BiasAdd" or consumer.get_attr("data_format") == b"NHWC")
        )
        return (consumer, tf.reshape(self._get_tensor(operand), [-1])) if is_per_channel else None

    def _emit_convolution(self, operation: Any) -> List[Any]:
        """Emit a convolution with the scales and shifts after it folded in, and return the folded operations."""
        output, kernel, folded = operation.outputs[0], self._get_tensor(operation.inputs[1]), []
        channel_shape = kernel.shape[2:] if operation.type == "DepthwiseConv2dNative" else kernel.shape[3:]
        bias = tf.zeros(channel_shape.num_elements())
        match = self._find_affine_consumer(output)
        while match:
            consumer, operand = match
            if consumer.type == "Mul":
                kernel, bias = kernel * tf.reshape(tf.broadcast_to(operand, bias.shape), channel_shape), bias * operand
            else:
                bias = bias + operand
            output = consumer.outputs[0]
            folded.append(consumer)
            match = self._find_affine_consumer(output)
        x = self._get_tensor(operation.inputs[0], self.use_bfloat16)
        if _suits_winograd(operation) and not self.use_bfloat16:
            y = winograd.convolve(x, kernel)
        else:
            (y,) = _create_operation(operation, [x, tf.cast(kernel, x.dtype)])
        self.tensors[output.name] = tf.nn.bias_add(y, tf.cast(bias, y.dtype)) if folded else y
        return folded


def _create_operation(original: Any, inputs: List[Any]) -> List[Any]:
    """Return the outputs of a copy of the operation `original` on `inputs`, which may be bfloat16 for float32."""
    attributes = {name: value for name, value in original.node_def.attr.items() if name != "_class"}
    if any(new.dtype != old.dtype for new, old in zip(inputs, original.inputs)):
        attributes["T"] = tf.compat.v1.AttrValue(type=tf.bfloat16.as_datatype_enum)
    outputs = tf.compat.v1.get_default_graph().create_op(original.type, inputs, attrs=attributes).outputs
    for new, old in zip(outputs, original.outputs):
        new.set_shape(old.shape)
    return list(outputs)

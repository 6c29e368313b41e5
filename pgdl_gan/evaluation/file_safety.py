"""Checks that a model file only computes, before any of it is loaded or run."""

from __future__ import annotations

import builtins
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from pgdl_gan.portable.errors import PgdlError

_ALLOWED_STATEFUL_OPS = re.compile(
    r"Assert|Assign\w*|\w*Variable(Op|V2|Shape)?|VarHandleOp|VarIsInitializedOp|IsVariableInitialized|Resource\w+"
    r"|RestoreV2|DisableCopyOnRead|DestroyResourceOp|StatefulPartitionedCall|If|While|Case|XlaCallModule|Xla(If|While)"
    r"|\w*HashTable\w*|LookupTable\w+|InitializeTable(FromTextFile)?(V2)?|TensorArray\w*|Stack\w*V2"
    r"|Random(Uniform|StandardNormal|Shuffle|Gamma|Poisson)\w*|Stateless\w+|\w*TruncatedNormal|Multinomial"
    r"|Rng\w*Skip|CudnnRNN\w*|Empty|Timestamp|CheckNumerics\w*|Print|PrintV2|ImageProjectiveTransform\w*"
)
_STATELESS_SIDE_EFFECT_OPS = re.compile(
    r"\w*(PyFunc|Dataset|File|Debug|Grpc|Rpc)\w*|ImmutableConst|Abort|Restore|RestoreSlice|LoadAndRemapMatrix"
    r"|GenerateVocabRemapping"
)
_CHECKPOINT_WRITER_OPS = ("SaveV2", "MergeV2Checkpoints")
_KERAS2_MODULES = re.compile(
    r"(tf_)?keras(\.src)?(\.(layers|engine|models|initializers|regularizers|constraints|activations|mixed_precision)"
    r"(\.\w+)*)?|builtins"
)
_KERAS2_FUNCTIONS = re.compile(
    r"(compat\.v1\.)?((__operators__|math|nn|linalg|image|strings|signal)\.\w+|\w+)",
)


def _has_side_effect(node: Any) -> bool:
    """Return whether a graph node can reach files, the network or Python. Unknown stateful ops count as such."""
    from tensorflow.python.framework import op_def_registry

    if node.op == "PrintV2":
        return node.attr["output_stream"].s.startswith(b"file:")
    if _ALLOWED_STATEFUL_OPS.fullmatch(node.op) or node.op == "ShardedFilename":
        return False
    definition = op_def_registry.get(node.op)  # None for a call of a library function
    return bool(definition and (definition.is_stateful or _STATELESS_SIDE_EFFECT_OPS.fullmatch(node.op)))


def _find_reachable(roots: Iterable[str], edges: dict[str, list[str]]) -> set[str]:
    reachable, pending = set(), list(roots)
    while pending:
        if (name := pending.pop()) not in reachable:
            reachable.add(name)
            pending += edges.get(name, [])
    return reachable


def _get_node_name(tensor_name: str) -> str:
    return tensor_name.removeprefix("^").split(":")[0]


def _list_called_functions(node: Any) -> list[str]:
    names = [function.name for value in node.attr.values() for function in (value.func, *value.list.func)]
    return [f"function:{name}" for name in (node.op, *names)]


def _iter_unsafe_ops(meta_graph: Any) -> Iterator[str]:
    """Yield the ops with side effects. Every SavedModel has a saver, which is allowed if nothing else can call it."""
    graph = meta_graph.graph_def
    bodies = {node.name: [node] for node in graph.node}
    bodies |= {f"function:{function.signature.name}": function.node_def for function in graph.library.function}
    edges = {
        name: [callee for node in body for callee in _list_called_functions(node)] for name, body in bodies.items()
    }
    for node in graph.node:
        edges[node.name] += map(_get_node_name, node.input)
    saver = _find_reachable([_get_node_name(meta_graph.saver_def.save_tensor_name)], edges)
    entry_tensors = [meta_graph.saver_def.restore_op_name]
    entry_tensors += [name for collection in meta_graph.collection_def.values() for name in collection.node_list.value]
    entry_tensors += [
        tensor.name for signature in meta_graph.signature_def.values() for tensor in signature.outputs.values()
    ]
    entry_functions = [f"function:{name}" for name in meta_graph.object_graph_def.concrete_functions]
    other_nodes = {node.name for node in graph.node} - saver
    executed = _find_reachable([*map(_get_node_name, entry_tensors), *entry_functions, *other_nodes], edges)
    for name, body in bodies.items():
        for node in body:
            if _has_side_effect(node) and (name in executed or node.op not in _CHECKPOINT_WRITER_OPS):
                yield node.op


def check_saved_model(directory: Path) -> None:
    """Raise `PgdlError` if the SavedModel in `directory` has an op that reaches outside the computation."""
    from tensorflow.core.protobuf import saved_model_pb2

    saved_model = saved_model_pb2.SavedModel.FromString((directory / "saved_model.pb").read_bytes())
    for meta_graph in saved_model.meta_graphs:
        for op in _iter_unsafe_ops(meta_graph):
            raise PgdlError(
                f"{directory} is refused because its graph has the op {op}, which can access files or run code. If you "
                "trust it, load it yourself and pass the object to pgdl_gan.rank."
            )


def _iter_unsafe_objects(config: Any) -> Iterator[str]:
    if isinstance(config, dict):
        class_name, options = config.get("class_name", ""), config.get("config", {})
        if class_name in ("Lambda", "__lambda__"):
            yield "a Lambda layer"
        elif config.get("module") and not _KERAS2_MODULES.fullmatch(config["module"]):
            yield f"the custom object {config['module']}.{options if class_name == 'function' else class_name}"
        elif config.get("module") == "builtins" and hasattr(
            builtins, options if class_name == "function" else class_name
        ):
            yield f"the Python built-in {options if class_name == 'function' else class_name}"
        elif class_name in ("TFOpLambda", "SlicingOpLambda", "ClassMethod", "InstanceMethod"):
            function_name = options.get("function", options.get("method_name", ""))
            if not _KERAS2_FUNCTIONS.fullmatch(function_name) or re.search("file|print|func|load|debug", function_name):
                yield f"a call of tf.{function_name}"
        elif class_name == "TensorFlowOpLayer":
            from tensorflow.core.framework import node_def_pb2

            if _has_side_effect(node_def_pb2.NodeDef(op=(op := options["node_def"]["op"]))) or op == "PrintV2":
                yield f"the op {op}"
    if isinstance(config, dict | list):
        for child in config.values() if isinstance(config, dict) else config:
            yield from _iter_unsafe_objects(child)


def check_keras2_config(config: dict[str, Any], path: Path) -> None:
    """Raise `PgdlError` if a Keras 2 model config refers to anything but Keras's own layers and tensor functions."""
    for description in _iter_unsafe_objects({key: value for key, value in config.items() if key != "compile_config"}):
        raise PgdlError(
            f"{path} is refused because it has {description}, which can run any code. If you trust it, load it "
            "yourself and pass the object to pgdl_gan.rank."
        )

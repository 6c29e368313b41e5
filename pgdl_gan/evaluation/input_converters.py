"""Converts a dataset's float32 examples to the inputs that a model takes.

A model does not always declare its container or dtype, so each function here lists the candidates, the user's own
form first. `PreprocessedModel` uses the first one that the model accepts.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from pgdl_gan.data.datasets import Dataset
from pgdl_gan.data.images import Normalization, ResizeOptions, get_image_layout, get_normalizer
from pgdl_gan.evaluation.adapters import EstimatorAdapter, Inputs, ModelAdapter, Shape, cast_array, map_inputs
from pgdl_gan.portable.errors import PgdlError

if TYPE_CHECKING:
    import pandas as pd

    from pgdl_gan.data.encoding import RowEncoding, TableEncoding

Converter = Callable[[np.ndarray], Inputs]


def _is_channels_first(shape: Shape) -> bool:
    return len(shape) == 3 and (shape[0] or 5) <= 4 < (shape[2] or 5)


def get_declared_resize_options(adapter: ModelAdapter) -> ResizeOptions:
    """Return the image size and channel count that a model declares."""
    shape = next(iter(adapter.shapes.values())) if len(adapter.shapes) == 1 else ()
    if len(shape) not in (2, 3) or min(side or 4 for side in shape[-2:][: 1 + (len(shape) == 2)]) < 4:
        return ResizeOptions(antialias=adapter.antialias)
    height, width, channels = (*shape[1:], shape[0]) if _is_channels_first(shape) else (*shape, 1)[:3]
    size = (height, width) if height and width and min(height, width) >= 4 else None
    return ResizeOptions(size, channels, antialias=adapter.antialias)


def _reshape_to_declared(x: np.ndarray, shape: Shape | None) -> np.ndarray:
    """Return a batch in the layout of `shape`, or unchanged if it cannot have that shape."""
    layout, actual = get_image_layout(x.shape[1:]), x.shape[1:]
    if shape is None or len(shape) == len(actual) and all(a in (None, b) for a, b in zip(shape, actual, strict=True)):
        return x
    if len(shape) == 3 and layout.is_image:
        return np.moveaxis(layout.to_hwc(x), -1, 1) if _is_channels_first(shape) else layout.to_hwc(x)
    if shape == (None,) or math.prod(side or 0 for side in shape) == math.prod(actual):
        return x.reshape(len(x), *(side or -1 for side in shape))
    return x


def _get_input_names(adapter: ModelAdapter) -> list[str]:
    return [name for name in adapter.shapes if name is not None]


def _match_names(input_names: list[str], keys: Iterable[Any]) -> dict[str, Any]:
    """Return the dataset's key for each input name that has one. Exporters replace punctuation with underscores."""

    def sanitize_name(name: Any) -> str:
        return re.sub(r"\W", "_", str(name).strip()).strip("_").casefold()

    keys = list(keys)
    exact, sanitized = {str(key): key for key in keys}, {sanitize_name(key): key for key in keys}
    matches = {name: exact.get(name, sanitized.get(sanitize_name(name))) for name in input_names}
    return {name: key for name, key in matches.items() if key is not None}


def _bind_array(adapter: ModelAdapter, x: np.ndarray) -> Inputs:
    """Return one array as the model's inputs. If the model names one input per column, it is split."""
    names = _get_input_names(adapter)
    if names and isinstance(adapter, EstimatorAdapter) and x[:1].size == len(names):
        import pandas as pd

        return pd.DataFrame(x.reshape(len(x), -1), columns=names)
    if len(names) > 1:
        raise PgdlError(
            f"The model takes the named inputs {', '.join(names[:30])}. Pass a DataFrame or a dict of them."
        )
    x = _reshape_to_declared(x, next(iter(adapter.shapes.values()), None))
    return {names[0]: x} if names else x


def _convert_column(column: Any) -> np.ndarray:
    """Return a Series as an array with NaN for missing values. An array is returned as it is."""
    is_extension = not isinstance(column.dtype, np.dtype) and column.hasnans
    return column.to_numpy(object, na_value=np.nan) if is_extension else np.asarray(column)


def _bind_named(adapter: ModelAdapter, keys: dict[str, Any], data: Any) -> Inputs:
    """Return the columns or entries of `data` under the model's input names. `keys` maps the latter to the former."""
    if not isinstance(adapter, EstimatorAdapter):
        return {
            name: _reshape_to_declared(_convert_column(data[key]), adapter.shapes[name]) for name, key in keys.items()
        }
    import pandas as pd

    table = pd.DataFrame(map_inputs(np.ravel, data)) if isinstance(data, dict) else data
    return table[list(keys.values())].set_axis(list(keys), axis=1)


def _compose(*functions: Callable[[Any], Any]) -> Converter:
    """Return the function that applies `functions` from left to right."""

    def apply_all(value: Any) -> Any:
        for function in functions:
            value = function(value)
        return value

    return apply_all


def _list_image_converters(
    adapter: ModelAdapter, dataset: Dataset, normalize: Normalization | None
) -> Iterator[Converter]:
    layout = get_image_layout(dataset.examples.shape)

    def convert_images(x: np.ndarray) -> Inputs:
        if normalize:
            x = layout.from_hwc(get_normalizer(normalize)(layout.to_hwc(x))).astype(np.float32)
        if adapter.shapes:
            return _bind_array(adapter, x)
        return np.moveaxis(layout.to_hwc(x), -1, 1) if adapter.channels_first and dataset.is_from_files else x

    converters: list[Converter] = [convert_images]
    if dataset.image_dtype != np.float32 and not normalize:
        converters.append(_compose(partial(cast_array, dtype=dataset.image_dtype.name), convert_images))
    for convert in converters:
        if dataset.image_key is not None and not _get_input_names(adapter):
            yield _compose(convert, lambda x: {dataset.image_key: x})
        yield convert


def _list_dtype_converters(adapter: ModelAdapter, decode: Converter) -> Iterator[Converter]:
    """Yield `decode` with the dataset's dtypes, and then with float32, for a model that declares no dtype."""

    def widen_integers(array: np.ndarray) -> np.ndarray:  # arithmetic on these overflows silently
        return array.astype(np.float32) if array.dtype.kind in "biu" and array.dtype.itemsize <= 2 else array

    if not adapter.dtypes and not isinstance(adapter, EstimatorAdapter):
        yield _compose(decode, partial(map_inputs, widen_integers))
    yield decode
    if not adapter.dtypes:
        yield _compose(decode, partial(map_inputs, partial(cast_array, dtype="float32")))


def _list_vector_converters(adapter: ModelAdapter, *decoders: Converter) -> Iterator[Converter]:
    for decode in decoders:
        for convert in _list_dtype_converters(adapter, decode):
            yield _compose(convert, partial(_bind_array, adapter))


def _list_table_converters(adapter: ModelAdapter, encoding: TableEncoding, table: pd.DataFrame) -> Iterator[Converter]:
    decode, names = partial(encoding.decode, table=table), _get_input_names(adapter)
    keys = _match_names(names, table)
    if names and len(keys) == len(names):
        yield _compose(decode, partial(_bind_named, adapter, keys))
        if isinstance(adapter, EstimatorAdapter):  # LightGBM and XGBoost take text only with the dtype `category`
            categorical = table.astype(dict.fromkeys(table.select_dtypes(["object", "string"]), "category"))
            yield _compose(partial(encoding.decode, table=categorical), partial(_bind_named, adapter, keys))
        return
    if len(names) > 1 or names and isinstance(adapter, EstimatorAdapter):
        missing_name = next(name for name in names if name not in keys)
        raise PgdlError(
            f"The model takes the column {missing_name!r}, and the dataset has {table.columns[:30].tolist()}. "
            "Pass the table that the model was fitted on."
        )
    if isinstance(adapter, EstimatorAdapter) and adapter.shapes[None] != (None,):  # it was fitted on an array
        yield _compose(decode, lambda rows: rows.to_numpy())
    if adapter.accepts_any_container:
        yield decode
        if table.shape[1] == 1:
            yield _compose(decode, lambda rows: rows.iloc[:, 0])
    yield from _list_vector_converters(
        adapter, encoding.decode_to_vectors, partial(encoding.decode_to_vectors, include_categories=False)
    )
    if not adapter.shapes:
        yield from _list_dtype_converters(
            adapter, _compose(decode, lambda rows: {name: _convert_column(column) for name, column in rows.items()})
        )


def _list_row_converters(adapter: ModelAdapter, encoding: RowEncoding) -> Iterator[Converter]:
    from pgdl_gan.data.encoding import ArrayEncoding, DictEncoding, SparseEncoding

    if isinstance(encoding, DictEncoding):
        names = _get_input_names(adapter)
        if names and len(keys := _match_names(names, encoding.arrays)) == len(names):
            yield _compose(encoding.decode, partial(_bind_named, adapter, keys))
            return
        if not names and not isinstance(adapter, EstimatorAdapter) and not adapter.dtypes:
            yield from _list_dtype_converters(adapter, encoding.decode)
        if len(encoding.arrays) == 1:
            yield from _list_vector_converters(
                adapter, _compose(encoding.decode, lambda data: next(iter(data.values())))
            )
        yield from _list_vector_converters(adapter, encoding.decode_to_vectors)
    elif isinstance(encoding, ArrayEncoding) and not isinstance(encoding, SparseEncoding):
        yield from _list_vector_converters(adapter, encoding.decode)
    else:
        if adapter.accepts_any_container:
            yield encoding.decode
        yield from _list_vector_converters(
            adapter,
            _compose(encoding.decode, lambda data: data.toarray() if hasattr(data, "toarray") else np.array(data)),
        )


def list_converters(adapter: ModelAdapter, dataset: Dataset, normalize: Normalization | None) -> list[list[Converter]]:
    """Return the candidate converters, by priority, for each parsing of the dataset. Only a CSV file has several."""
    shape, encoding = dataset.examples.shape, dataset.encoding
    if normalize and not get_image_layout(shape).is_image:
        raise PgdlError(f"`normalize` applies only to images, and the inputs have shape {shape}.")
    if not dataset.can_generate and not adapter.accepts_any_container:
        raise PgdlError(
            "No generator can be trained on raw text or on a very wide sparse matrix: pass token IDs or dense "
            "embeddings, with the model that takes them."
        )
    if encoding is None:
        return [list(_list_image_converters(adapter, dataset, normalize))]
    from pgdl_gan.data.encoding import TableEncoding

    if isinstance(encoding, TableEncoding):
        tables = (*encoding.alternatives[:1], encoding.table, *encoding.alternatives[1:])
        return [list(_list_table_converters(adapter, encoding, table)) for table in tables]
    return [list(_list_row_converters(adapter, encoding))]

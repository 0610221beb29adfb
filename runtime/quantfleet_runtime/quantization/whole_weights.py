"""ONNX Runtime's quantizers, rounding all channels of a weight at once.

Their own loops over the channels take four fifths of the time of a recipe. These give the same bytes for
the usual weights, float32 to symmetric Int8, and leave the others to those loops.
"""

from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import numpy_helper
from onnxruntime.quantization import onnx_quantizer, qdq_quantizer, quant_utils
from onnxruntime.quantization.base_quantizer import QuantizationParams

_INT8 = onnx.TensorProto.INT8


class IntegerQuantizer(onnx_quantizer.ONNXQuantizer):  # type: ignore[misc]
    def quantize_weight_per_channel_impl(
        self, name: str, dtype: int, axis: int, reduce_range: bool = True, keep_float_weight: bool = False
    ) -> Any:
        weight = _usual_weight(self, name, dtype)
        if weight is None or keep_float_weight or not self.is_weight_symmetric(dtype):
            return super().quantize_weight_per_channel_impl(
                name, dtype, axis, reduce_range, keep_float_weight
            )
        scales = channel_scales(weight, axis, self.reduce_range and reduce_range)
        self.model.initializer_extend(
            [
                # Not as raw bytes, which the quantizer could not widen for a bias that would overflow.
                onnx.helper.make_tensor(f"{name}_scale", onnx.TensorProto.FLOAT, scales.shape, scales),
                numpy_helper.from_array(np.zeros(len(scales), np.int8), f"{name}_zero_point"),
                numpy_helper.from_array(_rounded(weight, axis, scales), f"{name}_quantized"),
            ]
        )
        return f"{name}_quantized", f"{name}_zero_point", f"{name}_scale"


class QdqQuantizer(qdq_quantizer.QDQQuantizer):  # type: ignore[misc]
    tensors_to_quantize: dict[str, Any]

    def _calc_initializer_quant_params(self) -> dict[str, Any]:
        everything, found = self.tensors_to_quantize, {}
        for name, tensor in everything.items():
            is_weight = tensor.tensor_type is qdq_quantizer.QDQQuantTensorType.WEIGHT
            weight = _usual_weight(self, name, self.weight_qType) if is_weight else None
            if weight is not None and tensor.axis is not None:
                axis = tensor.axis % weight.ndim
                scales = channel_scales(weight, axis, self.reduce_range)
                zeros = np.zeros(len(scales), np.int8)
                found[name] = QuantizationParams(zero_point=zeros, scale=scales, quant_type=_INT8, axis=axis)
        self._whole = set(found)
        self.tensors_to_quantize = {name: each for name, each in everything.items() if name not in found}
        found |= super()._calc_initializer_quant_params()
        self.tensors_to_quantize = everything
        return found

    def _add_qdq_nodes_for_initializer(self, weight: onnx.TensorProto) -> None:
        name = weight.name
        if name not in self._whole or name in self.quantized_value_map:
            super()._add_qdq_nodes_for_initializer(weight)
            return
        # Read again, because a bias that would overflow has widened some scales since.
        settings = self.initializer_quant_params[name]
        axis, integers = settings["axis"], f"{name}_quantized"
        constants = self._make_scale_zp_initializers(name, settings)
        scale, zero = constants.scale.name, constants.zero_point.name
        rounded = _rounded(numpy_helper.to_array(weight), axis, settings["scale"])
        self.model.add_initializer(numpy_helper.from_array(rounded, integers))
        output = quant_utils.add_dequant_output_suffix(name)
        self.model.replace_input_of_all_nodes(name, output)
        self._create_dq_node(integers, output, quant_utils.add_dequant_suffix(name), scale, zero, axis=axis)
        value = quant_utils.QuantizedValue(
            name, integers, scale, zero, quant_utils.QuantizedValueType.Initializer, axis=axis
        )
        self.quantized_value_map[name] = qdq_quantizer.QDQTensorQuantizedValue(value, None, None)


def _usual_weight(quantizer: Any, name: str, dtype: int) -> NDArray[np.float32] | None:
    weight = quant_utils.find_by_name(name, quantizer.model.initializer())
    plain = (
        dtype == _INT8 and quantizer.min_real_range is None and name not in quantizer.tensor_quant_overrides
    )
    if not plain or weight is None or weight.data_type != onnx.TensorProto.FLOAT or not weight.dims:
        return None
    values = numpy_helper.to_array(weight)
    return values if values.size and np.isfinite(values).all() else None


def channel_scales(weight: NDArray[np.float32], axis: int, reduce_range: bool) -> NDArray[np.float32]:
    low, high = quant_utils.get_qmin_qmax_for_qType(_INT8, reduce_range, symmetric=True)
    others = tuple(each for each in range(weight.ndim) if each != axis % weight.ndim)
    steps = 2 * np.abs(weight).max(axis=others).astype(np.float64) / (int(high) - int(low))
    return np.where(steps < np.finfo(np.float32).tiny, 1, steps).astype(np.float32)


def _rounded(weight: NDArray[Any], axis: int, scales: NDArray[np.float32]) -> NDArray[np.int8]:
    shape = [-1 if each == axis % weight.ndim else 1 for each in range(weight.ndim)]
    rounded: NDArray[np.int8] = np.round(weight / scales.reshape(shape)).clip(-128, 127).astype(np.int8)
    return rounded

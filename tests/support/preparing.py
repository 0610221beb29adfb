"""Running the prepare stage on a manifest, and asking the result as the server would."""

import tempfile
from pathlib import Path

import onnx
from onnx import helper, numpy_helper

from quantfleet_api.schema import LOCAL
from quantfleet_api.spec.root import BuildSpec
from quantfleet_runtime.core.access import Access
from quantfleet_runtime.core.artifact import Execution
from quantfleet_runtime.core.engine import OnnxEngine
from quantfleet_runtime.core.prepared import Prepared
from quantfleet_runtime.stages.prepare import prepare
from quantfleet_runtime.targets.context import Context
from quantfleet_runtime.tasks import load_task
from quantfleet_runtime.tasks.evaluation import answer_all


def no_cache(step, inputs, output, produce):
    produce()


def run_prepare(folder, model, data, *, cache=no_cache, **sections):
    """`model` and `data` are paths or whole sections. Small sizes, unless `sections` says otherwise."""
    model, data = (part if isinstance(part, dict) else {"uri": part} for part in (model, data))
    document = {
        "target": "CPU",
        "report": {"batchSizes": [1]},
        **sections,
        "model": model | {"uri": str(model["uri"])},
        "calibration": {
            "data": data | {"uri": str(data["uri"])},
            "samples": 8,
            **sections.get("calibration", {}),
        },
        "gate": {"minSamples": 8, **sections.get("gate", {})},
    }
    work = Path(tempfile.mkdtemp(dir=folder))
    (work / "scratch").mkdir()
    access = Access(work / "scratch", local_root=folder)
    context = Context(
        BuildSpec.model_validate(document, context=LOCAL), True, work / "scratch", access, cache
    )
    prepare(context, work / "prepared")
    return Prepared(work / "prepared")


def ask(prepared, *inputs):
    task = load_task(prepared.task_folder)
    return answer_all(OnnxEngine(prepared.model), task, map(task.encode, inputs), Execution())


def float_scores(prepared):
    """Every metric of the task, on the gate's rows."""
    answers, labels = ask(prepared, *(sample.inputs for sample in prepared.gate())), prepared.gate().labels
    metrics = load_task(prepared.task_folder).metrics_for(labels[0])
    return {name: metric.score(metric.rows(answers, labels)) for name, metric in metrics.items()}


def operators(prepared):
    return [node.op_type for node in onnx.load(prepared.model, load_external_data=False).graph.node]


def write_graph(path, nodes, inputs, outputs, weights=None, *, opset=17, functions=(), **saving):
    """`inputs` and `outputs` map names to shapes of floats, or to (ONNX type, shape)."""

    def values(shapes):
        typed = {
            name: s if isinstance(s, tuple) else (onnx.TensorProto.FLOAT, s) for name, s in shapes.items()
        }
        return [helper.make_tensor_value_info(name, *kind) for name, kind in typed.items()]

    initializers = [numpy_helper.from_array(tensor, name) for name, tensor in (weights or {}).items()]
    imports = [helper.make_opsetid("", opset), *(helper.make_opsetid(f.domain, 1) for f in functions)]
    graph = helper.make_graph(nodes, "test", values(inputs), values(outputs), initializers)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(
        helper.make_model(graph, opset_imports=imports, functions=functions, ir_version=9), path, **saving
    )
    return path

"""Models of ONNX Runtime's own operators."""

from onnx import ModelProto, helper
from onnx_models import check_model, run, single_operator

DOMAIN = "com.microsoft"


def with_domain(model):
    proto = ModelProto.FromString(model)
    if all(entry.domain != DOMAIN for entry in proto.opset_import):
        proto.opset_import.append(helper.make_opsetid(DOMAIN, 1))
    return proto.SerializeToString()


def microsoft_operator(op_type, *inputs, **options):
    model, feeds = single_operator(op_type, *inputs, domain=DOMAIN, **options)
    return with_domain(model), feeds


def check(op_type, *inputs, **options):
    check_model(*microsoft_operator(op_type, *inputs, **options), "webgpu")


def results(op_type, *inputs, **options):
    return run(*microsoft_operator(op_type, *inputs, **options), "webgpu")

import pytest


@pytest.fixture(params=["numpy", "webgpu"])
def device(request):
    return request.param

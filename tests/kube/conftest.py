import pytest

from tests.harness.apiserver import ApiServer
from tests.harness.faulty_proxy import FaultyProxy
from tests.harness.operators import OperatorProcess


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    with ApiServer(tmp_path_factory.mktemp("apiserver")) as server:
        server.start_controllers()
        yield server


@pytest.fixture
def kube(server):
    return server.kube


@pytest.fixture
def namespace(server):
    namespace = server.kube.namespace()
    server.grant_operator(namespace)
    return namespace


@pytest.fixture
def proxy(server):
    proxy = FaultyProxy(server)
    yield proxy
    proxy.close()


@pytest.fixture
def start_operator(server, namespace, tmp_path):
    operators = []

    def start(**options):
        operators.append(OperatorProcess(server, namespace, tmp_path, **options).start())
        return operators[-1]

    yield start
    for operator in operators:
        operator.kill()
        print(operator.log)


@pytest.fixture
def operator(start_operator):
    operator = start_operator()
    yield operator
    assert "Traceback" not in operator.log

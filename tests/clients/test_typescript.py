import os

from tests.support.programs import need, output_of


def test_its_own_tests_pass_against_a_live_server(typescript, smollm2_mesh):
    server = {"RADIXMESH_ADDRESS": smollm2_mesh.grpc_address, "RADIXMESH_URL": smollm2_mesh.url}
    command = need("node"), "--test-reporter=tap", "dist/test/client.test.js"
    report = output_of(*command, cwd=typescript, env=os.environ | server)
    assert "\n# fail 0\n" in report
    assert "\n# pass 0\n" not in report


def test_it_is_formatted(typescript):
    assert "All matched files use" in output_of(need("npm"), "run", "lint", cwd=typescript)

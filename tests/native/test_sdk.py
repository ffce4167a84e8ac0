"""Building against the library: flags, pkg-config, CMake, C++, and the switch."""

import re
import sys

import pytest

import layerscope
from layerscope.auto import SDK
from tests.client.recording import Recording
from tests.native.building import HERE, STRICT, call, sdk
from tests.program import ROOT

GUARDED = ["request", "request/detector", "request/detector/conv", "request/after"]


def paths_of(*command, folder):
    assert not call(*command, env={"LAYERSCOPE_ADDRESS": f"file:{folder}/run.bin"}).stderr
    return Recording((folder / "run.bin").read_bytes()).paths


def symbols(path, *options):
    return {line.split()[-1] for line in call("nm", *options, path).stdout.splitlines()}


def test_pkg_config_and_scope_guards(tmp_path):
    env = {"PKG_CONFIG_PATH": f"{sdk('--prefix')[0]}/lib/pkgconfig"}
    flags = call("pkg-config", "--cflags", "--libs", f"layerscope = {layerscope.__version__}", env=env).stdout.split()
    call("c++", "-std=c++11", *STRICT, HERE / "guards.cpp", "-o", tmp_path / "app", *flags)
    assert paths_of(tmp_path / "app", folder=tmp_path) == GUARDED
    assert Recording((tmp_path / "run.bin").read_bytes()).packets[0].software == f"layerscope {layerscope.__version__}"


def test_cmake(tmp_path):
    targets = "layerscope", "sources"
    lines = ["cmake_minimum_required(VERSION 3.16)", "project(app C CXX)", "find_package(layerscope REQUIRED)"]
    for name in targets:
        lines += [f'add_executable({name} "{HERE}/guards.cpp")', f"target_link_libraries({name} layerscope::{name})"]
    (tmp_path / "CMakeLists.txt").write_text("\n".join(lines))
    call("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={sdk('--prefix')[0]}")
    call("cmake", "--build", tmp_path / "build")
    for name in targets:
        assert paths_of(tmp_path / "build" / name, folder=tmp_path) == GUARDED


@pytest.mark.parametrize(("compiler", "source"), [("cc", "scenes.c"), ("c++", "guards.cpp")])
def test_switched_off_it_leaves_nothing(compiler, source, tmp_path):
    call(compiler, *STRICT, "-O1", "-DLAYERSCOPE_DISABLE", f"-I{SDK}/include", HERE / source, "-o", tmp_path / "app")
    assert not [name for name in symbols(tmp_path / "app") if "layerscope" in name]


def test_only_the_header_s_names_are_exported():
    declared = set(re.findall(r"LAYERSCOPE_API .*?(layerscope_\w+)\(", (SDK / "include/layerscope.h").read_text()))
    assert symbols(SDK / "lib/liblayerscope.so", "-D", "--defined-only") == declared


def test_dlclose_leaves_it_working(tmp_path):
    script = f"""
import _ctypes, ctypes, time
library = ctypes.CDLL({str(SDK / "lib/liblayerscope.so")!r})
library.layerscope_connect.restype = ctypes.c_void_p
library.layerscope_network_new(ctypes.c_void_p(library.layerscope_connect(None)), b"plugin")
_ctypes.dlclose(library._handle)
assert "liblayerscope" in open("/proc/self/maps").read()
"""
    paths_of(sys.executable, "-c", script, folder=tmp_path)
    assert Recording((tmp_path / "run.bin").read_bytes()).typed("network")[0].name == "plugin"


def test_a_plugin_with_the_sources_and_its_own_thread_locals_can_be_loaded(tmp_path):
    """It is also the manual's command for C++."""
    (tmp_path / "plugin.cpp").write_text("thread_local char scratch[1 << 16];")
    call("gcc", "-shared", "-fPIC", "plugin.cpp", *sdk("--sources"), "-lstdc++", "-o", "plugin.so", cwd=tmp_path)
    call(sys.executable, "-c", "import ctypes; ctypes.CDLL('./plugin.so').layerscope_close(None)", cwd=tmp_path)


@pytest.mark.parametrize(("language", "compiler"), [("c", "cc"), ("cpp", "c++")])
def test_the_manual_s_examples(language, compiler, tmp_path):
    example = re.search(f"```{language}\n(.*?)```", (ROOT / "docs/c.md").read_text(), re.DOTALL)[1]
    (source := tmp_path / f"app.{language}").write_text(example)
    call(compiler, *STRICT, source, "-o", tmp_path / "app", *sdk())
    assert "detector/conv1" in {path.removeprefix("request/") for path in paths_of(tmp_path / "app", folder=tmp_path)}

"""`record --auto` on conda-forge's llama.cpp, and on the programs that it must leave alone."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import urllib.request

import pytest

from layerscope import auto
from layerscope.auto import auto_environment
from layerscope_server.api import Views
from tests import program, reports
from tests.client.recording import Recording
from tests.native.building import HERE, LLAMA_CPP, call, make_model

PROMPT = "The quick brown fox jumps over the lazy dog"
EMBEDDING, FEED_FORWARD = 64, 128
WITH_LLAMA = [f"-I{LLAMA_CPP}/include", f"-L{LLAMA_CPP}/lib", f"-Wl,-rpath,{LLAMA_CPP}/lib", "-lllama"]


@pytest.fixture(scope="session")
def model(tmp_path_factory, missing):
    if not (LLAMA_CPP / "bin/llama-bench").exists():
        missing(f"needs llama.cpp: micromamba create -p {LLAMA_CPP} -c conda-forge 'llama.cpp=9222=cpu*'")
    return make_model(tmp_path_factory.mktemp("model") / "tiny.gguf", "--blocks", "3", "--type", "q8_0")


def llama(name, model, *arguments):
    return [LLAMA_CPP / f"bin/llama-{name}", "-m", model, "-t", "1", *arguments]


def preloading(path, **more):
    return auto_environment() | {"LAYERSCOPE_ADDRESS": f"file:{path}", **more}


def evaluations(path, *keys):
    with Views(path) as views:
        found = views.inferences.order("start_ns").select("attributes").fetchall()
    return [tuple(map(attributes.get, keys)) for (attributes,) in found]


def record(*command, **options):
    return program.run("record", "--no-armnn", "--auto", *command, **options)


def test_llama_bench(model, tmp_path):
    command = llama("bench", model, "-p", "64", "-n", "40", "-r", "2", "-o", "json")
    done = record("-o", tmp_path / "report.json", "--", *command)
    prompts, steps = json.loads(done.stdout)
    [network] = json.loads((tmp_path / "report.json").read_text())["networks"]
    generation, layers = network["generation"], {layer["name"]: layer for layer in network["layers"]}
    assert network["name"] == f"random-llama ({steps['model_type']})"
    assert (generation["requests"], generation["generated_tokens"]) == (2, 80)
    # The same evaluations, between the program's own readings of the clock.
    assert 0 < generation["total_ns"] <= sum(steps["samples_ns"])
    assert network["inferences"]["count"] == 3 + 1 + 80
    assert network["inferences"]["with_layers"] == 2 + 1 + 3
    assert [network["environments"][0][key] for key in ("runtime", "threads")] == ["llama.cpp", 1]
    assert sum(layer["parameters"] or 0 for layer in layers.values()) == prompts["model_n_params"]
    assert sum(layer["weight_bytes"] or 0 for layer in layers.values()) == prompts["model_size"]
    assert "blk.*.ffn_up" in [branch["name"] for branch in network["tree"]]
    up, in_blas, size = layers["blk.1.ffn_up"], layers["blk.1.ffn_up (BLAS)"], EMBEDDING * FEED_FORWARD
    assert [up[key] for key in ("op", "backend", "dtype", "count")] == ["MUL_MAT", "CPU", "int8", 4]
    assert (up["flops"], up["bytes"]) == (4 * 2 * size, 4 * (size * 34 // 32 + 4 * (EMBEDDING + FEED_FORWARD)))
    assert (in_blas["backend"], in_blas["flops"]) == ("BLAS", 2 * 64 * 2 * size)
    assert layers["blk.0.attn_norm"]["op"] == "RMS_NORM+MUL"
    assert all(layer["flops"] is not None for layer in layers.values())


def test_one_run_after_another_is_not_taken_for_a_services_workers(model):
    command = shlex.join(map(str, llama("bench", model, "-p", "0", "-n", "2", "-r", "1")))
    done = record("--", "sh", "-c", f"{command}; {command}")
    assert (done.stdout + done.stderr).count("tokens a second") == 2


def test_each_further_thread_count_is_in_its_network_s_name(model, tmp_path):
    call(*llama("bench", model, "-t", "2", "-p", "0", "-n", "1", "-r", "1"), env=preloading(tmp_path / "run.bin"))
    first, second = Recording((tmp_path / "run.bin").read_bytes()).typed("network")
    assert second.name == f"{first.name}, threads: 2"


@pytest.mark.parametrize("every", ["", "1"])
def test_the_text_is_the_same(model, tmp_path, every):
    """Not by llama-completion, whose last output may be lost as it exits."""
    command = LLAMA_CPP / "bin/llama-simple", "-m", model, "-n", "20", PROMPT
    plain, profiled = call(*command), call(*command, env=preloading(tmp_path / "run.bin", LAYERSCOPE_NODES_EVERY=every))
    assert profiled.stdout == plain.stdout
    assert len(re.findall(r" w\d+", plain.stdout)) == len(evaluations(tmp_path / "run.bin")) == 20


@pytest.mark.parametrize(("every", "timed"), [("", 2), ("1", 21), ("0", 0)])
def test_llama_completion(model, tmp_path, every, timed):
    command = llama("completion", model, "-no-cnv", "--seed", "1", "--ignore-eos", "-n", "20", "-p", PROMPT)
    assert "layerscope" not in call(*command, env=preloading(tmp_path / "run.bin", LAYERSCOPE_NODES_EVERY=every)).stderr
    tokens = 1 + len(f" {PROMPT}".replace(" ", "\u2581").encode())  # one to begin with, and one for each byte
    assert evaluations(tmp_path / "run.bin", "phase", "tokens", "context") == [
        ("prefill", "2", "0"),
        ("prefill", str(tokens), "0"),
        *(("decode", "1", str(tokens + step)) for step in range(19)),
    ]
    [network] = reports.of(tmp_path / "run.bin")["networks"]
    assert [network["generation"][key] for key in ("requests", "prompt_tokens", "generated_tokens")] == [1, tokens, 20]
    assert network["inferences"]["with_layers"] == timed


def test_diff_compares_every_evaluation_and_says_how_many_have_nodes(model, tmp_path):
    for name in "base.bin", "new.bin":
        call(*llama("bench", model, "-p", "0", "-n", "400", "-r", "1"), env=preloading(tmp_path / name))
    text = " ".join(program.run("diff", "base.bin", "new.bin", "--warmup", "0", cwd=tmp_path).stdout.split())
    assert "399 inferences in 1 run" in text
    assert "layer times cover 13 of 399 inferences" in text


def test_llama_server(model, tmp_path):
    command = llama("server", model, "--host", "127.0.0.1", "--port", "0", "-np", "2", "--no-warmup")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def complete(prompt, count):
        body = json.dumps({"prompt": prompt, "n_predict": count, "temperature": 0, "ignore_eos": True})
        with opener.open(f"http://127.0.0.1:{port}/completion", body.encode()) as response:
            return json.load(response)

    env = os.environ | preloading(tmp_path / "run.bin")
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as server:
        try:
            port = next(found[1] for line in server.stderr if (found := re.search(r"listening on .*:(\d+)", line)))
            answers = [complete(PROMPT, 10), complete(PROMPT, 10), complete("Another", 5)]
            complete([[300, 301, 302], [310, 311, 312]], 8)
        finally:
            server.terminate()
            server.communicate()
    assert answers[0]["content"] == answers[1]["content"]
    found = evaluations(tmp_path / "run.bin", "phase", "tokens", "batch")
    prompts = [("prefill", str(answer["timings"]["prompt_n"]), "1") for answer in answers]
    expected = [prompts[0], *[("decode", "1", "1")] * 9, prompts[1], *[("decode", "1", "1")] * 9, prompts[2]]
    start = found.index(prompts[0])
    assert found[start : start + len(expected)] == expected
    assert ("decode", "1", "2") in found
    report = reports.of(tmp_path / "run.bin")
    assert report["networks"][0]["generation"]["generated_tokens"] == 10 + 10 + 5 + 2 * 8
    assert any("several sequences" in note for note in report["notes"])


def batches(model, folder, steps):
    """The evaluations' phases and requests, and the report."""
    if not (driver := model.with_name("batches")).exists():
        call("cc", HERE / "batches.c", "-o", driver, "-pthread", *WITH_LLAMA)
    call(driver, model, *steps, env=preloading(folder / "run.bin", LAYERSCOPE_NODES_EVERY="0"))
    return evaluations(folder / "run.bin", "phase", "request"), reports.of(folder / "run.bin")


def test_requests_that_share_a_cache_are_told_apart(model, tmp_path):
    requests = [  # Each is its prompt, and then its steps.
        ("l0,0,3", ""),  # It asks for one token,
        ("l0,3,5", "l0,8,1"),  # and the next one adds to its prompt.
        ("l1,0,2", "l1,2,1"),
        ("l0,7,1", "l0,8,1"),  # Its prompt is cached, in the other sequence.
        ("wait l0,9,1", "l0,10,1"),  # It carries on from there.
        ("n0,11,4 l0,15,1", "l0,16,1"),  # Its prompt's last chunk is one token.
        ("u0,17,4", ""),  # A chat's opening,
        ("wait u0,21,4 u0,25,2", "u0,27,1"),  # and what a person then types.
    ]
    found, report = batches(model, tmp_path, " ".join(map(" ".join, requests)).split())
    assert found == [
        (phase, str(number))
        for number, request in enumerate(requests, 1)
        for phase, steps in zip(("prefill", "decode"), request, strict=True)
        for _ in steps.replace("wait", "").split()
    ]
    generation = report["networks"][0]["generation"]
    assert [generation[key] for key in ("requests", "prompt_tokens", "generated_tokens")] == [6, 20, 12]
    assert generation["total_ns"] < 1000e9  # One wait.
    assert len(report["notes"]) == 1


def test_drafts_and_sequences_that_take_turns_are_noted(model, tmp_path):
    found, report = batches(model, tmp_path, ["l0,0,3", "a0,3,5", "l0,5,1", "a0,6,5", "l1,0,2", "l0,11,1"])
    assert found[:4] == [("prefill", "1"), *[("decode", "1")] * 3]
    assert ["checked a draft" in report["notes"][1], "several sequences" in report["notes"][2]] == [True, True]


def test_the_program_s_own_callback_still_sees_what_it_asks_for(model, tmp_path):
    (tmp_path / "text").write_text(PROMPT * 10)
    for name, env in ("plain", {}), ("profiled", preloading(tmp_path / "run.bin", LAYERSCOPE_NODES_EVERY="2")):
        call(
            *llama("imatrix", model, "-f", "text", "-c", "64", "-b", "64", "-o", f"{name}.gguf"), env=env, cwd=tmp_path
        )
    assert (tmp_path / "profiled.gguf").read_bytes() == (tmp_path / "plain.gguf").read_bytes()
    assert reports.layers(reports.of(tmp_path / "run.bin"), "count")["embd"]


def test_a_library_that_was_opened_privately(model, tmp_path):
    """As Python's bindings do. The function that they call is found by its address, and not through the linker."""
    (tmp_path / "binding.c").write_text("""
        #include <dlfcn.h>
        #include <llama.h>
        int generate(const char *path) {
            __typeof__(llama_decode) *decode = dlsym(dlopen("libllama.so.0", RTLD_NOW), "llama_decode");
            struct llama_context_params options = llama_context_default_params();
            options.n_threads = options.n_threads_batch = 1;
            struct llama_context *context = llama_init_from_model(llama_model_load_from_file(path, llama_model_default_params()), options);
            llama_token tokens[] = {300, 301, 302};
            return decode(context, llama_batch_get_one(tokens, 3)) || decode(context, llama_batch_get_one(tokens, 1));
        }""")  # noqa: E501
    call("cc", "-shared", "-fPIC", "binding.c", "-o", "binding.so", *WITH_LLAMA, cwd=tmp_path)
    script = f"import ctypes; assert not ctypes.CDLL('./binding.so').generate({bytes(model)!r})"
    call(sys.executable, "-c", script, env=preloading(tmp_path / "run.bin"), cwd=tmp_path)
    assert evaluations(tmp_path / "run.bin", "phase", "tokens", "context") == [
        ("prefill", "3", None),
        ("decode", "1", None),
    ]
    assert reports.layers(reports.of(tmp_path / "run.bin"), "count")["result_output"] == 2


def test_an_unknown_build_runs_unharmed(model, tmp_path):
    """It is a real build, in which a function that llama-bench does not call has another name."""
    shutil.copytree(LLAMA_CPP / "lib", tmp_path / "lib", copy_function=os.symlink, symlinks=True)
    (library := tmp_path / "lib/libllama.so.0").unlink()
    real = (LLAMA_CPP / "lib/libllama.so.0").read_bytes()
    library.write_bytes(real.replace(b"llama_n_threads\0", b"llama_n_threadz\0"))
    (tmp_path / "bin").mkdir()
    bench, *arguments = llama("bench", model, "-p", "0", "-n", "4", "-r", "1")
    done = record("--", shutil.copy(bench, tmp_path / "bin"), *arguments)
    assert "tg4" in done.stdout
    assert done.stderr.count("this build of llama.cpp is not profiled: it has no llama_n_threads\n") == 1


STATIC = '#include <stdio.h>\nint main(void) { return puts("tokenizer.ggml.model") < 0; }'


def test_a_static_build_is_named(tmp_path, model):
    assert b"tokenizer.ggml.model" in (LLAMA_CPP / "lib/libllama.so.0").read_bytes()
    call("cc", "-static", "-xc", "-", "-o", tmp_path / "llama-cli", input=STATIC)
    done = record("--", tmp_path / "llama-cli")
    assert done.stderr.splitlines() == [
        "This build of llama.cpp was not profiled: it is linked statically. Build it with -DBUILD_SHARED_LIBS=ON."
    ]


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
@pytest.mark.parametrize("own_options", [{}, {"ASAN_OPTIONS": "detect_leaks=1"}])
def test_a_sanitized_program_is_left_alone(tmp_path, sanitizer, own_options):
    call("cc", f"-fsanitize={sanitizer}", "-xc", "-", "-o", tmp_path / "app", input=STATIC)
    assert not call("setarch", "-R", tmp_path / "app", env=preloading(tmp_path / "run.bin") | own_options).stderr


def test_other_programs_get_no_thread_and_no_further_library(tmp_path):
    command = ["sh", "-c", "ls /proc/$$/task | wc -l; grep -o '/.*[.]so.*' /proc/$$/maps | sort -u"]
    plain, preloaded = call(*command), call(*command, env=preloading(tmp_path / "run.bin"))
    [added] = set(preloaded.stdout.splitlines()) - set(plain.stdout.splitlines())
    assert (os.path.basename(added), preloaded.stderr) == ("liblayerscope_llama_cpp.so", "")
    assert not (tmp_path / "run.bin").exists()


def test_a_command_for_another_processor_gets_no_preload(tmp_path, missing):
    if not shutil.which("arm-linux-gnueabihf-gcc"):
        missing("needs arm-linux-gnueabihf-gcc")
    call("arm-linux-gnueabihf-gcc", "-xc", "-", "-o", tmp_path / "app", input=STATIC)
    assert "LD_PRELOAD" not in auto_environment(str(tmp_path / "app"))
    assert "LD_PRELOAD" in auto_environment("sh")


def test_an_installation_with_a_space_in_its_path(tmp_path, monkeypatch):
    monkeypatch.setattr(auto, "_PRELOAD", shutil.copy(auto._PRELOAD, tmp_path / "my library.so"))
    done = call("cat", "/proc/self/maps", env=auto_environment())
    assert ("my library.so" in done.stdout, done.stderr) == (True, "")

"""MiniLM on OpenVINO against ONNX Runtime, in FP32 and INT8, on tokenized texts of sms_spam."""

import sys
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks import streams, text
from benchmarks.measure import batches, interleave, rate, report, run
from laya_plugins.build.quantize import quantize
from shared_core.models import tokens

sys.modules["openvino_telemetry"] = None  # OpenVINO then uses a stand-in that sends nothing
import openvino  # noqa: E402


def inputs_of(ids: list[list[int]]) -> dict[str, np.ndarray]:
    matrix, mask = tokens.pad(ids)
    return {"input_ids": matrix, "attention_mask": mask, "token_type_ids": matrix * 0}


def engines(file: Path, threads: int) -> dict:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(file, options)
    # Without the hint, OpenVINO computes in BF16 on processors that have it.
    config = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32"}
    request = openvino.Core().compile_model(file, "CPU", config).create_infer_request()
    return {
        "ONNX Runtime": lambda inputs: session.run(None, inputs)[0],
        "OpenVINO": lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0],
    }


def main(data: Path, work: Path) -> None:
    frame = streams.read(data, "sms_spam").sample(frac=1, random_state=0)
    text.build(frame, fp32 := work / "text")
    quantize(fp32, frame[-200:].to_dict("records"), int8 := work / "text-int8", "int8", 1, True)
    files = {"FP32": fp32 / "encoder.onnx", "INT8": int8 / "encoder.onnx"}
    ids, *_ = tokens.Tokenizer(fp32 / "tokenizer.json", 512)(list(frame["text"][:128]))
    calls = {
        "one text": [inputs_of([one]) for one in ids],
        "batches of 64, grouped by length": [
            inputs_of([batch[row] for row in group])
            for batch in batches(ids, 64)
            for group in tokens.by_length(batch)
        ],
    }
    for precision, file in files.items():
        for threads in (1, 2):
            contenders = engines(file, threads)
            first, second = (engine(calls["one text"][0]) for engine in contenders.values())
            print(f"\nThe outputs differ by up to {np.abs(first - second).max():.1e}")
            for title, inputs in calls.items():
                rounds = {n: rate(f, inputs, len(ids) / len(inputs)) for n, f in contenders.items()}
                report(f"{precision}, {threads} thread(s), {title}", interleave(rounds, 5))


if __name__ == "__main__":
    run(main)

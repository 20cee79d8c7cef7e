"""docling's own VLM pipeline as a contestant. It takes a PDF, a file for the result, and its settings as JSON."""

import json
import sys
import time
from importlib.metadata import version
from pathlib import Path

import torch
from docling.datamodel.accelerator_options import AcceleratorOptions
from docling.datamodel.base_models import InputFormat
from docling.datamodel.pipeline_options import VlmConvertOptions, VlmPipelineOptions
from docling.datamodel.settings import settings
from docling.datamodel.vlm_engine_options import TransformersVlmEngineOptions
from docling.document_converter import DocumentConverter, PdfFormatOption
from docling.pipeline.vlm_pipeline import VlmPipeline


def load(dtype: str, threads: int, page_batch: int, max_tokens: int) -> DocumentConverter:
    torch.set_num_threads(threads)
    settings.perf.page_batch_size = page_batch
    # The checkpoint's own config turns the KV cache off.
    engine = TransformersVlmEngineOptions(torch_dtype=dtype, use_kv_cache=True)
    model = VlmConvertOptions.from_preset("granite_docling", engine_options=engine)
    model.model_spec.max_new_tokens = max_tokens
    cpu = AcceleratorOptions(device="cpu", num_threads=threads)
    options = VlmPipelineOptions(vlm_options=model, accelerator_options=cpu)
    pdf = PdfFormatOption(pipeline_cls=VlmPipeline, pipeline_options=options)
    converter = DocumentConverter(format_options={InputFormat.PDF: pdf})
    converter.initialize_pipeline(InputFormat.PDF)
    return converter


if __name__ == "__main__":
    pdf, output, chosen = sys.argv[1:]
    converter = load(**json.loads(chosen))
    started = time.perf_counter()
    result = converter.convert(pdf)
    report = {
        "markdown": result.document.export_to_markdown(),
        "converting_s": time.perf_counter() - started,
        "version": version("docling"),
    }
    Path(output).write_text(json.dumps(report))

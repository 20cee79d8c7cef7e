"""Converts a document to Markdown with docling's own pipeline, which sends each page to a prefill-pool server.

prefill-pool serve --model ibm-granite/granite-docling-258M
python examples/docling_client.py report.pdf --pages 1 3 > report.md

It needs docling, but not prefill-pool. The server's key, if it has one, is read from PREFILL_POOL_API_KEY.
"""

import argparse
import os
import sys

from docling.datamodel.base_models import InputFormat
from docling.datamodel.pipeline_options import VlmConvertOptions, VlmPipelineOptions
from docling.datamodel.vlm_engine_options import ApiVlmEngineOptions
from docling.document_converter import DocumentConverter, PdfFormatOption
from docling.pipeline.vlm_pipeline import VlmPipeline


def converter_for(server: str, api_key: str | None) -> DocumentConverter:
    engine = ApiVlmEngineOptions(
        url=f"{server.rstrip('/')}/v1/chat/completions",
        headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
        params={"model": "ibm-granite/granite-docling-258M"},
        timeout=1200,  # The default is one minute, and a few cores take longer over a page.
        concurrency=4,
    )
    options = VlmPipelineOptions(
        vlm_options=VlmConvertOptions.from_preset("granite_docling", engine_options=engine), enable_remote_services=True
    )
    pdf = PdfFormatOption(pipeline_cls=VlmPipeline, pipeline_options=options)
    return DocumentConverter(format_options={InputFormat.PDF: pdf})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pdf")
    parser.add_argument("--pages", nargs=2, type=int, default=(1, sys.maxsize), metavar=("FIRST", "LAST"))
    parser.add_argument("--server", default="http://127.0.0.1:8000")
    arguments = parser.parse_args()
    converter = converter_for(arguments.server, os.environ.get("PREFILL_POOL_API_KEY"))
    result = converter.convert(arguments.pdf, page_range=tuple(arguments.pages))
    print(result.document.export_to_markdown())
    sys.exit("\n".join(error.error_message for error in result.errors) or None)

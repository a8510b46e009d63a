"""Small stand-ins for the benchmarks' models and workloads, and the process that forks the others.

The models lie in folders named as the hub's are, and a folder wins over the hub.
"""

import shutil
from dataclasses import replace
from importlib import import_module

from benchmarks import locomo, pictures, workloads
from benchmarks.direct import step_times
from tests import gguf_files, tiny, translators
from tests.benchmarks.forks import fork_on_request
from tests.encoders import models as encoders
from tests.pictures import models as with_eyes
from tests.tools.models import HERMES
from tokenmill.contracts import Request
from tokenmill.service.model import load_model
from tokenmill.settings import Settings

EMBEDDER, GGUF_FILES = "small/embedder", "gguf"
WORKLOADS = {
    name: replace(
        each,
        prompts=min(each.prompts, 2),
        together=min(each.together, 2),
        new_tokens=min(each.new_tokens, 4),
        prompt_tokens=min(each.prompt_tokens, 16),
    )
    for name, each in workloads.WORKLOADS.items()
}
_IMPORTS = (
    *("tokenmill.cli.serve", "tokenmill.cli.batch", "tokenmill.memory.hook"),
    *("transformers.models.llama.modeling_llama", "transformers.models.t5.modeling_t5"),
)


def save_models(root):
    def folder(name):
        (root / name).mkdir(parents=True)
        return root / name

    sizes = {"max_position_embeddings": 8192, "hidden_size": 64, "intermediate_size": 64}
    decoder = tiny.save("llama", folder(workloads.DECODER), changes=sizes)
    (decoder / "chat_template.jinja").write_text(HERMES)
    shutil.copytree(decoder, root / workloads.LARGEST_DECODER)
    gguf_files.write(decoder, file := folder(GGUF_FILES) / "small.gguf")
    for model in (workloads.DECODER, workloads.LARGEST_DECODER):
        for kind in ("Q8_0", *workloads.FILE_TYPES):
            shutil.copy(file, file.with_name(f"{model.partition('/')[2]}-{kind}.gguf"))

    translator = translators.save("t5", folder(workloads.SEQ2SEQ))
    task = {"prefix": "translate English to German: ", "num_beams": 2, "max_length": 8}
    tiny.edit_json(translator / "config.json", task_specific_params={"translation_en_to_de": task})

    encoders.write_modules(encoders.save("bert", folder(EMBEDDER)), encoders.pooling("mean_tokens"))
    encoders.save("bert", folder(locomo.RERANKER), encoders.CLASSIFIER)
    seeing = with_eyes.save("idefics3", folder(pictures.MODEL))
    names = ["input_ids", "attention_mask"]
    tiny.edit_json(seeing / "tokenizer_config.json", model_input_names=names)
    (seeing / "processor_config.json").write_text('{"image_seq_len": 4}')


if __name__ == "__main__":
    workloads.WORKLOADS.update(WORKLOADS)
    for name in _IMPORTS:
        import_module(name)
    # This loads the kernels. A pool of threads would not survive a fork.
    backend = load_model(Settings(model_id=workloads.DECODER, threads=1)).backend
    step_times(backend, [Request([5], 2)])
    fork_on_request()

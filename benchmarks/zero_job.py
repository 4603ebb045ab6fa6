"""An unchanged Trainer under ZeRO-3: `zero_job.py SAVE_STEPS`. It can resume by itself."""

import importlib
import os
import sys
import warnings
from pathlib import Path

import torch
import transformers

os.environ["DS_ACCELERATOR"] = "cpu"
# It takes minutes to build, and serves inference.
importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
warnings.simplefilter("ignore", FutureWarning)  # DeepSpeed causes one with each collective


class Steps(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.is_world_process_zero:
            print(f"finished step {state.global_step}", flush=True)


buckets = dict.fromkeys(("reduce_bucket_size", "stage3_prefetch_bucket_size"), "auto")
config = {
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": "auto", **buckets},
    "zero_allow_untested_optimizer": True,
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_clipping": "auto",
}
arguments = transformers.TrainingArguments(
    "output",
    max_steps=10**5,
    per_device_train_batch_size=8,
    save_steps=int(sys.argv[1]),
    save_total_limit=2,
    logging_steps=1,
    deepspeed=config,
    use_cpu=True,
    disable_tqdm=True,
    report_to="none",
)
transformers.set_seed(0)
shape = {"hidden_size": 256, "intermediate_size": 688, "num_attention_heads": 4}
model = transformers.LlamaForCausalLM(
    transformers.LlamaConfig(vocab_size=2048, num_hidden_layers=4, **shape)
)
rows = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(2048, (4096, 128))]
complete = [path.parent for path in Path("output").glob("checkpoint-*/trainer_state.json")]
last = max(complete, key=lambda path: int(path.name.partition("-")[2]), default=None)
trainer = transformers.Trainer(model, arguments, train_dataset=rows, callbacks=[Steps()])
trainer.train(resume_from_checkpoint=last and str(last))

"""Fine-tunes all weights of a language model with TRL. docs/memory.md has the commands for one GPU and for several."""

from dataclasses import dataclass

import datasets
import transformers
import trl

from ampstep.integrations.transformers import AmpStepMixin


class SFTTrainer(AmpStepMixin, trl.SFTTrainer):
    pass


@dataclass
class Job:
    model: str
    dataset: str
    storage: str = "24/8/8"
    offload: str | None = None


def main():
    job, config = transformers.HfArgumentParser((Job, trl.SFTConfig)).parse_args_into_dataclasses()
    config.model_init_kwargs = {"dtype": "bfloat16", **(config.model_init_kwargs or {})}  # TRL's default is fp32.
    texts = datasets.load_dataset(job.dataset, split="train")
    trainer = SFTTrainer(
        job.model, config, train_dataset=texts, step_options={"storage": job.storage, "offload": job.offload}
    )
    trainer.train(resume_from_checkpoint=config.resume_from_checkpoint)
    print(trainer.step)
    trainer.save_model()


if __name__ == "__main__":
    main()

"""Makes transformers' `Trainer` move each evaluation batch's predictions to the host."""

from typing import Any

from memrepro.engine.transforms.base import Transform
from memrepro.engine.transforms.call_sites import ConstructorCall


class EvalOffload(Transform):
    default_reason = "no Trainer of transformers accumulates predictions in an evaluation"

    def visit_training_arguments(self, call: ConstructorCall) -> None:
        if self.scenario.device != "cuda":
            self.reason = "on a CPU the predictions are already in host memory"
        elif call.keywords["eval_accumulation_steps"] == 1:
            self.reason = "eval_accumulation_steps is already 1"
        elif self.set_arguments(call, eval_accumulation_steps=1):
            self.note = "the host holds all predictions, twice while Trainer concatenates them"

    def visit_evaluation(self, trainer: Any) -> None:
        is_set = self.edits and trainer.args.eval_accumulation_steps == 1
        if is_set and not trainer.args.batch_eval_metrics:  # which keeps no predictions
            self.confirm()

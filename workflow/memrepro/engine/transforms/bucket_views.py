"""Makes the gradients views of DDP's buckets, which are otherwise a second copy of them."""

from memrepro.engine.transforms.base import Transform
from memrepro.engine.transforms.call_sites import ConstructorCall


class BucketViews(Transform):
    default_reason = "the workload does not use DistributedDataParallel"

    def visit_ddp_call(self, call: ConstructorCall) -> None:
        if call.keywords.get("gradient_as_bucket_view"):
            self.reason = "gradient_as_bucket_view is already set"
        elif self.set_arguments(call, gradient_as_bucket_view=True):
            self.confirm()

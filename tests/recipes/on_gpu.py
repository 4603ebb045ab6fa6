import torch.distributed as dist

from lockstep.recipes import classifier


def build():
    def check(context):
        assert dist.get_backend() == "nccl" and next(context.model.parameters()).is_cuda

    recipe = classifier.build(model="mlp")
    recipe.on_step = check
    return recipe

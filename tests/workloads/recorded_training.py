"""Models whose peaks others have recorded on real GPUs. docs/validation.md gives the sources."""

from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import fsdp


def setup(case: str, size: int, device: str):
    torch.set_default_device(device)
    return CASES[case](size)


def create_training_step(model, compute_loss):
    optimizer = torch.optim.Adam(model.parameters())

    def run_step():
        model.zero_grad()
        compute_loss().backward()
        optimizer.step()

    return run_step


def prepare_rnn(rnn_class, hidden_size):
    model = nn.Sequential(rnn_class(9, hidden_size, 4, batch_first=True), nn.Linear(hidden_size, 1))
    inputs = [torch.empty(16, 8000, 9) for _ in range(32)]
    targets = [torch.empty(16, 8000, 1) for _ in inputs]
    return create_training_step(
        model, lambda: F.mse_loss(model[1](model[0](inputs[0])[0]), targets[0])
    )


def create_convolution(in_channels, out_channels, kernel_size, stride=1):
    padding = kernel_size // 2
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels))


class Bottleneck(nn.Module):
    def __init__(self, in_channels, width, stride):
        super().__init__()
        self.branch = nn.Sequential(
            create_convolution(in_channels, width, 1),
            nn.ReLU(inplace=True),
            create_convolution(width, width, 3, stride),
            nn.ReLU(inplace=True),
            create_convolution(width, 4 * width, 1),
        )
        self.shortcut = nn.Identity()
        if in_channels != 4 * width:
            self.shortcut = create_convolution(in_channels, 4 * width, 1, stride)

    def forward(self, x):
        return self.branch(x).add_(self.shortcut(x)).relu_()


def create_resnet50():
    layers = [create_convolution(3, 64, 7, 2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1)]
    channels = 64
    for stage, block_count in enumerate((3, 4, 6, 3)):
        for index in range(block_count):
            layers.append(Bottleneck(channels, 64 << stage, 2 if stage and not index else 1))
            channels = 256 << stage
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2048, 1000))


def prepare_resnet50(batch_size):
    model = create_resnet50()
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl")
        model = nn.parallel.DistributedDataParallel(model)
    images, labels = torch.empty(batch_size, 3, 224, 224), torch.arange(batch_size)
    return create_training_step(model, lambda: F.cross_entropy(model(images), labels))


class DecoderBlock(nn.Module):
    """A pre-norm block. `attend` maps the packed queries, keys and values to the merged heads."""

    def __init__(self, width, inner_width, bias):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.merge = nn.Linear(width, 3 * width, bias), nn.Linear(width, width, bias)
        self.up, self.down = (
            nn.Linear(width, inner_width, bias),
            nn.Linear(inner_width, width, bias),
        )

    def forward(self, x, attend):
        x = x + self.merge(attend(self.qkv(self.norms[0](x))))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


def split_heads(qkv, head_size):
    return [x.view(*x.shape[:2], -1, head_size).transpose(1, 2) for x in qkv.chunk(3, dim=2)]


def merge_heads(heads):
    return heads.transpose(1, 2).flatten(2)


class Gpt(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(2**15, width), nn.Embedding(1024, width)
        self.blocks = nn.ModuleList(DecoderBlock(width, 4 * width, bias=False) for _ in range(24))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 2**15, bias=False)

    @staticmethod
    def attend(qkv):
        heads = qkv.view(*qkv.shape[:2], 3, -1, 128).permute(2, 0, 3, 1, 4).unbind()
        return merge_heads(F.scaled_dot_product_attention(*heads, is_causal=True))

    def forward(self, ids):
        x = self.embedding(ids) + self.positions(torch.arange(1024))
        for block in self.blocks:
            x = block(x, self.attend)
        return self.head(self.norm(x))


def prepare_sharded_gpt(batch_size):
    dist.init_process_group("nccl")
    with torch.device("meta"):
        model = Gpt(2048)
    policy = fsdp.MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in [*model.blocks, model]:
        fsdp.fully_shard(module, mp_policy=policy)
    model.to_empty(device="cuda")
    ids, retained = torch.zeros(batch_size, 1024, dtype=torch.long), {}

    def compute_loss():
        retained["logits"] = model(ids)
        return F.cross_entropy(retained["logits"].float().view(-1, 2**15), ids.view(-1))

    return create_training_step(model, compute_loss)


def prepare_decoding(prompt_length):
    """The source's peak is in its uncached pass over 15 new tokens, beside the prompt's cache."""
    embedding, positions = nn.Embedding(4096, 128), nn.Embedding(512, 128)
    blocks = [DecoderBlock(128, 256, bias=True) for _ in range(2)]
    retained = []

    def run_block(block, x):
        def attend(qkv):
            query, key, value = split_heads(qkv, 32)
            scores = query @ key.transpose(2, 3) / 32**0.5
            mask = torch.ones(scores.shape[2:], dtype=torch.bool).triu_(1)
            scores = scores.masked_fill(mask, -torch.inf)
            weights = scores.softmax(dim=3)
            heads = merge_heads(weights @ value)
            intermediates.extend((scores, weights, mask, heads))
            retained.append(qkv)
            return heads

        intermediates = []  # the source's block is one function, so its locals outlive the MLP
        return block(x, attend)

    @torch.inference_mode()
    def run_step():
        retained.clear()
        for length in (prompt_length, prompt_length + 15):
            x = embedding(torch.zeros(2, length, dtype=torch.long)) + positions.weight[:length]
            for block in blocks:
                x = run_block(block, x)

    return run_step


CASES = {
    "decoding": prepare_decoding,
    "gru": partial(prepare_rnn, nn.GRU),
    "lstm": partial(prepare_rnn, nn.LSTM),
    "resnet50": prepare_resnet50,
    "sharded_gpt": prepare_sharded_gpt,
}

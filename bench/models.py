"""The models of the race. Each takes positional arguments and returns one tensor."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

DENSE_COLUMNS = 13
FEW_TOKENS = 1000


def mlp(*widths: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for fan_in, fan_out in pairwise(widths):
        layers += [nn.Linear(fan_in, fan_out), nn.ReLU()]
    return nn.Sequential(*layers[:-1])


class WideDeep(nn.Module):
    """Wide & Deep on one float row: an id for each table, then the numbers."""

    offsets: Tensor

    def __init__(self, table_rows: Sequence[int], width: int = 32) -> None:
        super().__init__()
        self.deep = nn.ModuleList(nn.Embedding(rows, width) for rows in table_rows)
        self.wide = nn.Embedding(sum(table_rows), 2)
        self.register_buffer("offsets", torch.tensor([0, *accumulate(table_rows[:-1])]))
        self.mlp = mlp(len(table_rows) * width + DENSE_COLUMNS, 1024, 512, 256, 2)

    def forward(self, x: Tensor) -> Tensor:
        ids, dense = x[:, : len(self.deep)].long(), x[:, len(self.deep) :]
        columns = torch.split(ids, 1, dim=1)
        parts = [table(column.squeeze(1)) for table, column in zip(self.deep, columns, strict=True)]
        deep = self.mlp(torch.cat([dense, *parts], dim=1))
        return torch.softmax(deep + self.wide(ids + self.offsets).sum(1), dim=1)


class DLRM(nn.Module):
    """A bottom MLP, the dot products of all pairs of features, and a top MLP."""

    left: Tensor
    right: Tensor

    def __init__(self, table_rows: Sequence[int], width: int = 16) -> None:
        super().__init__()
        self.tables = nn.ModuleList(nn.Embedding(rows, width) for rows in table_rows)
        self.bottom = nn.Sequential(mlp(DENSE_COLUMNS, 512, 256, 64, width), nn.ReLU())
        left, right = torch.tril_indices(len(table_rows) + 1, len(table_rows) + 1, -1)
        self.register_buffer("left", left)
        self.register_buffer("right", right)
        self.top = mlp(width + len(left), 512, 256, 1)

    def forward(self, dense: Tensor, ids: Tensor) -> Tensor:
        bottom = self.bottom(dense)
        looked_up = [table(ids[:, column]) for column, table in enumerate(self.tables)]
        features = torch.stack([bottom, *looked_up], dim=1)
        pairs = torch.bmm(features, features.transpose(1, 2))[:, self.left, self.right]
        return torch.sigmoid(self.top(torch.cat([bottom, pairs], dim=1)))


class Retrieval(nn.Module):
    """The best items for each query. Near ties may swap two ids, so it returns their scores."""

    def __init__(self, items: int, width: int, count: int) -> None:
        super().__init__()
        self.items, self.count = nn.Embedding(items, width), count

    def forward(self, queries: Tensor) -> Tensor:
        return (queries @ self.items.weight.T).topk(self.count).values


class Tagger(nn.Module):
    """A bidirectional LSTM that scores the tags of each token."""

    def __init__(self, vocabulary: int, width: int, tags: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, width)
        self.lstm = nn.LSTM(width, width, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * width, tags)

    def forward(self, ids: Tensor) -> Any:
        return self.head(self.lstm(self.words(ids))[0])


class UserTower(nn.Module):
    """A matching model of torch-rechub, in a form that every exporter takes."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, model.mode = model, "user"

    def forward(self, user: Tensor, history: Tensor) -> Any:
        return self.model({"user": user, "history": history})


class FirstOutput(nn.Module):
    """A Hugging Face model in a form that every exporter takes."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model, self.model_type = model, model.config.model_type

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Any:
        return (self.model(x) if mask is None else self.model(x, attention_mask=mask))[0]


class MeanPooled(FirstOutput):
    """A sentence's embedding: the mean of its tokens' states, at unit length."""

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Any:
        assert mask is not None
        weights = mask[..., None].float()
        total = (super().forward(x, mask) * weights).sum(1)
        return nn.functional.normalize(total / weights.sum(1).clamp(min=1e-9), dim=1)


class Logits(FirstOutput):
    """A reranker's scores for pairs of texts."""

    def forward(self, x: Tensor, mask: Tensor | None = None, types: Tensor | None = None) -> Any:
        return self.model(x, attention_mask=mask, token_type_ids=types).logits


class Ranker(nn.Module):
    """A user's columns, a candidate's, and attention from the candidate over the user's history."""

    def __init__(self, rows: int, users: int, items: int, width: int = 32) -> None:
        super().__init__()
        self.users = nn.ModuleList(nn.Embedding(rows, width) for _ in range(users))
        self.items = nn.ModuleList(nn.Embedding(rows, width) for _ in range(items))
        self.attention = mlp(4 * width, 64, 32, 1)
        self.top = mlp((users + 1 + items) * width, 512, 256, 128, 1)

    def forward(self, user: Tensor, history: Tensor, item: Tensor) -> Tensor:
        users = [table(user[:, column]) for column, table in enumerate(self.users)]
        items = [table(item[:, column]) for column, table in enumerate(self.items)]
        keys = self.items[0](history)
        query = items[0][:, None].expand_as(keys)
        scores = self.attention(torch.cat([query, keys, query - keys, query * keys], -1))
        weights = scores.masked_fill((history == 0)[..., None], -1e9).softmax(1)
        return self.top(torch.cat([*users, (weights * keys).sum(1), *items], 1))


@torch.no_grad()
def randomised(model: nn.Module) -> nn.Module:
    """Give weights under which a fault shows: every layer matters and no sigmoid saturates."""
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.weight.normal_(std=0.1)
        elif isinstance(module, nn.Linear | nn.Conv2d):
            module.weight.normal_(std=module.weight[0].numel() ** -0.5)
        elif isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            for scale in (module.weight, module.get_buffer("running_var")):
                scale.uniform_(0.5, 1.5)
            for shift in (module.bias, module.get_buffer("running_mean")):
                shift.normal_(std=0.1)
    return model


def rechub(architecture: str, table_rows: Sequence[int]) -> nn.Module:
    """A ranking model of torch-rechub, on Criteo's columns: I0, I1, ... and C0, C1, ..."""
    from torch_rechub.basic.features import DenseFeature, SparseFeature
    from torch_rechub.models import ranking

    dense = [DenseFeature(f"I{column}") for column in range(DENSE_COLUMNS)]
    sparse = [SparseFeature(f"C{column}", rows, 16) for column, rows in enumerate(table_rows)]
    arguments = {
        "WideDeep": (dense, sparse),
        "DeepFM": (dense + sparse, sparse),
        "DCN": (dense + sparse, 3),
    }
    layers = {"dims": [256, 128], "dropout": 0.2, "activation": "relu"}
    return randomised(getattr(ranking, architecture)(*arguments[architecture], layers))


def gru4rec(rows: int, width: int) -> nn.Module:
    """That of torch-rechub, with its two layers."""
    from torch_rechub.basic.features import SequenceFeature, SparseFeature
    from torch_rechub.models.matching import GRU4Rec

    user, item = ([SparseFeature(name, rows, width)] for name in ("user", "item"))
    history = [SequenceFeature("history", rows, width, "concat", shared_with="item")]
    return UserTower(randomised(GRU4Rec(user, history, item, [], {"dims": [128, width]})))


def pretrained(
    name: str, task: str = "", head: type[FirstOutput] = FirstOutput, **options: Any
) -> nn.Module:
    import transformers

    auto_class = getattr(transformers, f"AutoModel{task}")
    return head(auto_class.from_pretrained(name, **options))


def mobilenet_v2() -> nn.Module:
    import transformers

    config = transformers.MobileNetV2Config()
    config.num_labels = 1000
    return FirstOutput(randomised(transformers.MobileNetV2ForImageClassification(config)))


def causal_layer() -> nn.Module:
    """One layer of Qwen3-0.6B."""
    import transformers

    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "head_dim": 128}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8}
    config = transformers.Qwen3Config.from_dict(
        {"vocab_size": FEW_TOKENS, "num_hidden_layers": 1, "use_cache": False, **sizes, **heads}
    )
    return FirstOutput(randomised(transformers.Qwen3Model(config)))


def windowed_layer() -> nn.Module:
    """One of ModernBERT-base's layers with a window of 128."""
    import transformers

    config = transformers.ModernBertConfig.from_dict(
        {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}
    )
    return FirstOutput(randomised(transformers.ModernBertModel(config)))


def transformer_encoder(width: int) -> nn.Module:
    layer = nn.TransformerEncoderLayer(width, 8, 4 * width, batch_first=True)
    return randomised(nn.TransformerEncoder(layer, 4, enable_nested_tensor=False))

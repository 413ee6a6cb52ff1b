"""A recommender as it is served: retrieval, ranking, and an update while it runs.

The weights are random. Run it as `python examples/recommender.py`.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

import fusion_backend as fb

USERS, ITEMS, WIDTH, CANDIDATES = 1_000, 100_000, 32, 100


class Retriever(nn.Module):
    """The items whose vectors best match a user's, but for those that the user has seen."""

    def __init__(self) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(USERS, WIDTH), nn.Embedding(ITEMS, WIDTH)

    def forward(self, user: Tensor, seen: Tensor) -> Tensor:
        scores = self.users(user) @ self.items.weight.T
        return torch.topk(scores.scatter(1, seen, -torch.inf), CANDIDATES).indices


class Ranker(nn.Module):
    """A score for each row: a user with a history, and one candidate."""

    def __init__(self) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(USERS, WIDTH), nn.Embedding(ITEMS, WIDTH)
        self.history = nn.GRU(WIDTH, WIDTH, batch_first=True)
        self.mlp = nn.Sequential(nn.Linear(3 * WIDTH, 128), nn.ReLU(), nn.Linear(128, 1))

    def forward(self, user: Tensor, seen: Tensor, item: Tensor) -> Tensor:
        interest = self.history(self.items(seen))[0][:, -1]
        scores: Tensor = self.mlp(torch.cat([self.users(user), interest, self.items(item)], 1))
        return scores.squeeze(1)


def optimized(retriever: Retriever, ranker: Ranker) -> tuple[fb.FusedModel, fb.FusedModel]:
    user, seen, item = torch.arange(4), torch.randint(ITEMS, (4, 5)), torch.arange(4)
    return (
        fb.optimize(retriever, (user, seen)),
        # A call may give one row of these beside many items, and the GRU then runs once.
        fb.optimize(ranker, (user, seen, item), shared_inputs=["user", "seen"]),
    )


def recommend(
    retrieve: Callable[..., Tensor], rank: Callable[..., Tensor], user: Tensor, seen: Tensor
) -> dict[int, float]:
    """One user's candidates with their scores, the best first."""
    (items,) = retrieve(user, seen)
    scores, order = rank(user, seen, items).sort(descending=True)
    return dict(zip(items[order].tolist(), scores.tolist(), strict=True))


@torch.no_grad()
def main() -> None:
    torch.manual_seed(0)
    retriever, ranker = Retriever().eval(), Ranker().eval()
    retrieve, rank = optimized(retriever, ranker)
    user, seen = torch.tensor([7]), torch.tensor([[12, 345, 6789]])
    before = recommend(retrieve, rank, user, seen)
    print("The best five:", [*before][:5])

    # Training has moved item 42 towards this user, and has changed the ranker's last layer.
    retriever.items.weight[42] = 2 * retriever.users.weight[7]
    ranker.get_parameter("mlp.2.weight").mul_(1.1)
    retrieve.update_rows("items.weight", [42], retriever.items.weight[[42]])
    rank.update_weights(ranker.mlp.state_dict(prefix="mlp."))

    after = recommend(retrieve, rank, user, seen)
    print(f"Item 42 was a candidate: {42 in before}. It is one now: {42 in after}")

    def eager_rank(user: Tensor, seen: Tensor, items: Tensor) -> Tensor:
        return torch.as_tensor(ranker(user.expand(len(items)), seen.expand(len(items), -1), items))

    torch.testing.assert_close(
        after, recommend(retriever, eager_rank, user, seen), rtol=0, atol=1e-5
    )
    print("The candidates and their scores are those of eager PyTorch")


if __name__ == "__main__":
    main()

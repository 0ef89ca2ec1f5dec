"""The papers' equations. Each returns one value for each pair or token, and the caller takes the mean."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid


def bradley_terry(r_chosen: Tensor, r_rejected: Tensor, m: Tensor) -> Tensor:
    """HelpSteer3's scaled loss, −m · log σ(r_chosen − r_rejected). All are [pairs]; m = 1 is the plain loss."""
    return -m * logsigmoid(r_chosen - r_rejected)


def margin_bradley_terry(r_chosen: Tensor, r_rejected: Tensor, m: Tensor) -> Tensor:
    """−log σ(r_chosen − r_rejected − m). All are [pairs]."""
    return -logsigmoid(r_chosen - r_rejected - m)


def softened(
    loss: Callable[[Tensor, Tensor], Tensor], r_chosen: Tensor, r_rejected: Tensor, p: Tensor | float
) -> Tensor:
    """A pair's expected `loss`, where its label is right with probability p. All are [pairs]."""
    return p * loss(r_chosen, r_rejected) + (1 - p) * loss(r_rejected, r_chosen)


def tie(r_a: Tensor, r_b: Tensor) -> Tensor:
    """−½ log σ(r_a − r_b) − ½ log σ(r_b − r_a), which is least at equal scores. All are [pairs]."""
    return -(logsigmoid(r_a - r_b) + logsigmoid(r_b - r_a)) / 2


def pointwise(r: Tensor, t: Tensor) -> Tensor:
    """−t · log σ(r) − (1 − t) · log σ(−r), for a thumb or a rating as a target t from 0 to 1. All are [responses]."""
    return -t * logsigmoid(r) - (1 - t) * logsigmoid(-r)


def centring(r_chosen: Tensor, r_rejected: Tensor) -> Tensor:
    """(r_chosen + r_rejected)², since no preference fixes what is added to all scores. All are [pairs]."""
    return (r_chosen + r_rejected) ** 2


def dpo(log_ratio_chosen: Tensor, log_ratio_rejected: Tensor, beta: float) -> Tensor:
    """−log σ(β · (log π(y_w)/π_ref(y_w) − log π(y_l)/π_ref(y_l))). All are [pairs]."""
    return -logsigmoid(beta * (log_ratio_chosen - log_ratio_rejected))


def ipo(log_ratio_chosen: Tensor, log_ratio_rejected: Tensor, tau: float) -> Tensor:
    """(log π(y_w)/π_ref(y_w) − log π(y_l)/π_ref(y_l) − 1/(2τ))². All are [pairs]."""
    return (log_ratio_chosen - log_ratio_rejected - 1 / (2 * tau)) ** 2


def simpo(mean_log_pi_chosen: Tensor, mean_log_pi_rejected: Tensor, beta: float, gamma: float) -> Tensor:
    """−log σ(β · (log π(y_w)/|y_w| − log π(y_l)/|y_l|) − γ). All are [pairs]."""
    return -logsigmoid(beta * (mean_log_pi_chosen - mean_log_pi_rejected) - gamma)


def kto(r: Tensor, z_0: float, desirable: Tensor, beta: float, lambda_d: float, lambda_u: float) -> Tensor:
    """λ_y − v(x, y), with r = log π/π_ref. All are [responses].

    v is λ_D · σ(β(r − z₀)) for a desirable response, and λ_U · σ(β(z₀ − r)) for an undesirable one.
    """
    return torch.where(
        desirable, lambda_d * (1 - torch.sigmoid(beta * (r - z_0))), lambda_u * (1 - torch.sigmoid(beta * (z_0 - r)))
    )


def load_balancing(router_logits: Tensor, k: int) -> Tensor:
    """Switch Transformer's N · Σ_i f_i P_i, as one number, from logits [tokens, N experts].

    f_i is the share of tokens that have expert i among their top k, and P_i the router's mean probability for it.
    """
    p = router_logits.softmax(-1, dtype=torch.float32)
    f = torch.zeros_like(p).scatter(1, p.topk(k).indices, 1).mean(0)
    return p.shape[1] * (f * p.mean(0)).sum()


def leave_one_out(r: Tensor) -> Tensor:
    """RLOO's A_i = r_i − mean_{j≠i} r_j, over one prompt's [responses]. A response that is alone gets 0."""
    return r - (r.sum() - r) / (len(r) - 1) if len(r) > 1 else torch.zeros_like(r)


def group_relative(r: Tensor, scaled: bool = True) -> Tensor:
    """GRPO's A_i = (r_i − mean r) / std r, over one prompt's [responses]. Dr. GRPO's is not `scaled`."""
    return (r - r.mean()) / (r.std() + 1e-4 if scaled and len(r) > 1 else 1)


def policy_gradient(log_pi: Tensor, advantages: Tensor) -> Tensor:
    """−A · π/π_old where π_old is π: its value is −A, and its gradient REINFORCE's, −A ∇ log π."""
    return -advantages * torch.exp(log_pi - log_pi.detach())


def truncated_importance(log_pi: Tensor, log_q: Tensor, cap: float) -> Tensor:
    """min(π/q, C), the weight of the policy loss at tokens that q has sampled in place of π. All are [tokens]."""
    return torch.exp(log_pi - log_q).clamp(max=cap)


def token_rewards(reward: float, log_pi: Tensor, log_ref: Tensor, kl_coef: float) -> Tensor:
    """r_t = −kl_coef · log π(a_t)/π_ref(a_t), with the response's reward added at its last token. All are [tokens]."""
    r = -kl_coef * (log_pi - log_ref)
    r[-1] += reward
    return r


def gae(r: Tensor, v: Tensor, gamma: float, lam: float) -> Tensor:
    """A_t = Σ_k (γλ)^k δ_{t+k}, with δ_t = r_t + γ V_{t+1} − V_t and V = 0 after the last token. All are [tokens]."""
    delta = r + gamma * torch.cat([v[1:], v.new_zeros(1)]) - v
    advantages = [0.0]
    for delta_t in reversed(delta.tolist()):
        advantages.append(delta_t + gamma * lam * advantages[-1])
    return r.new_tensor(advantages[:0:-1])


def whitened(x: Tensor) -> Tensor:
    """(x − mean) / deviation, over all of x."""
    spread, centre = torch.std_mean(x, correction=0)
    return (x - centre) / (spread + 1e-8)


def explained_variance(v: Tensor, returns: Tensor) -> float | None:
    """1 − Var(R − V) / Var(R): 1 for a perfect critic, 0 for a constant one, and None where R does not vary."""
    variance = float(returns.var(correction=0))
    return 1 - float((returns - v).var(correction=0)) / variance if variance else None


def clipped_policy(log_pi: Tensor, log_pi_old: Tensor, advantages: Tensor, epsilon: float) -> Tensor:
    """−min(ρA, clip(ρ, 1 − ε, 1 + ε) A), with ρ = π/π_old. All are [tokens]."""
    return clipped_surrogate(log_pi - log_pi_old, advantages, epsilon, epsilon)


def clipped_surrogate(log_rho: Tensor, advantages: Tensor, epsilon_low: float, epsilon_high: float) -> Tensor:
    """−min(ρA, clip(ρ, 1 − ε_low, 1 + ε_high) A), with DAPO's two bounds. All are [tokens]."""
    rho = torch.exp(log_rho)
    return -torch.minimum(rho * advantages, rho.clamp(1 - epsilon_low, 1 + epsilon_high) * advantages)


def sequence_level(log_rho: Tensor, lengths: list[int]) -> Tensor:
    """GSPO's log s_i = (1/|y_i|) Σ_t log ρ_t, at every token of each response i. Both are [tokens]."""
    return torch.cat([response.mean().expand(len(response)) for response in log_rho.split(lengths)])


def kl_penalty(log_pi: Tensor, log_pi_old: Tensor, log_ref: Tensor) -> Tensor:
    """π/π_old · (π_ref/π − log π_ref/π − 1), whose mean over π_old's samples is KL(π ‖ π_ref). All are [tokens].

    GRPO's paper has it without the first factor, and its gradient is then not that of the KL.
    """
    log_ratio = log_ref - log_pi
    return torch.exp(log_pi - log_pi_old) * (torch.exp(log_ratio) - log_ratio - 1)


def clipped_value(v: Tensor, v_old: Tensor, returns: Tensor, epsilon: float) -> Tensor:
    """½ max((V − R)², (V_old + clip(V − V_old, −ε, ε) − R)²). All are [tokens]."""
    clipped = v_old + (v - v_old).clamp(-epsilon, epsilon)
    return torch.maximum((v - returns) ** 2, (clipped - returns) ** 2) / 2

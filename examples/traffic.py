"""Traffic assignment: the flows at which no driver can find a quicker route.

    python examples/traffic.py SiouxFalls_net.tntp SiouxFalls_trips.tntp

The feasible flows mix exponentially many routes, so projecting onto them is hard, but their oracle
is easy: send everyone along a shortest path. The files are in the TNTP format of Transportation
Networks for Research, at github.com/bstabler/TransportationNetworks.
"""

import argparse
import re
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import dijkstra

import ofwjax


class Network(NamedTuple):
    """A link's travel time is `free_time * (1 + delay * (flow / capacity) ** power)`."""

    tails: np.ndarray
    heads: np.ndarray
    capacity: np.ndarray
    free_time: np.ndarray
    delay: np.ndarray
    power: np.ndarray
    demand: np.ndarray  # the trips from each node to each other


def read_network(links_path, trips_path):
    text = links_path.read_text()
    links = np.loadtxt(text.splitlines(), comments=("<", "~"), usecols=range(7), ndmin=2)
    tails, heads = links[:, :2].T.astype(int) - 1
    first_through = re.search(r"<FIRST THRU NODE>\s*(\d+)", text)
    if len({*zip(tails, heads, strict=True)}) < len(links) or int(first_through[1]) > 1:
        raise ValueError("This example allows no parallel links, and no zones closed to traffic.")
    demand = np.zeros((max(tails.max(), heads.max()) + 1,) * 2)
    for block in trips_path.read_text().split("Origin")[1:]:
        for destination, trips in re.findall(r"(\d+)\s*:\s*([^;\s]+)", block):
            demand[int(block.split()[0]) - 1, int(destination) - 1] = float(trips)
    np.fill_diagonal(demand, 0)
    return Network(tails, heads, *links[:, [2, 4, 5, 6]].T, demand)


def flows_of(network):
    """The set of link flows that meet the demand."""
    shape, ends = network.demand.shape, (network.tails, network.heads)

    def all_or_nothing(times):
        # A method may ask about any direction, and Dijkstra's search never ends on a negative
        # cycle. Real travel times are positive, so the oracle is still exact for them.
        times = np.maximum(times, 0)
        _, previous = dijkstra(csr_array((times, ends), shape), return_predecessors=True)
        flow, (origin, node) = np.zeros(shape), np.nonzero(network.demand)
        trips = network.demand[origin, node]
        if (previous[origin, node] < 0).any():
            raise ValueError("Some trips have no route.")
        while node.size:  # every trip walks one link back toward its origin
            before = previous[origin, node]
            np.add.at(flow, (before, node), trips)
            walking = before != origin
            origin, node, trips = origin[walking], before[walking], trips[walking]
        return flow[ends]

    return ofwjax.sets.Custom(all_or_nothing, host=True)


def beckmann(flow, network):
    """The objective whose gradient is the links' travel times."""
    congestion = network.delay * (flow / network.capacity) ** network.power / (network.power + 1)
    return (network.free_time * flow * (1 + congestion)).sum()


def assign(network, rounds=3000):
    """The flows, and a lower bound on the objective from the Frank-Wolfe gap."""
    domain = flows_of(network)
    result = ofwjax.run(
        ofwjax.ofw(domain, step_size=lambda k: 2 / (k + 2)),
        lambda flow, _: beckmann(flow, network),
        domain.start(network.capacity),
        jnp.arange(rounds),
        metrics={"gap": ofwjax.metrics.gap},
    )
    return np.asarray(result.params, float), float((result.losses - result.metrics["gap"]).max())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("links", type=Path)
    parser.add_argument("trips", type=Path)
    parser.add_argument("--rounds", type=int, default=3000)
    arguments = parser.parse_args()

    network = read_network(arguments.links, arguments.trips)
    flow, lower = assign(network, arguments.rounds)
    objective = beckmann(flow, network)
    print(f"Beckmann objective: {objective:,.1f}")
    print(f"The gap puts it within {max(objective / lower - 1, 0):.4%} of the equilibrium's.")


if __name__ == "__main__":
    main()

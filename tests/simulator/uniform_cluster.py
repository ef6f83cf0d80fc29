"""An undisturbed cluster of equal nodes, with one driver."""

from simulator.drivers import Drivers
from simulator.processes import Processes
from simulator.ray_model import RayModel

from raymesh._control.core.nodes import HEAD


def start_uniform_cluster(world, nodes):
    """Returns the model of Ray, the driver, and the worker nodes, which have four CPUs each."""
    ray = RayModel(world, shuffles=False)
    driver = Drivers(world, ray, Processes(world, ray)).add()
    ray.add_node({"CPU": 0, HEAD: 1})
    workers = [ray.add_node({"CPU": 4}) for _ in range(nodes)]
    world.run(3)
    return ray, driver, workers

"""Two members start with different weights, and one sends its own to the other."""

import torch

import raymesh


class Worker:
    def __init__(self):
        self.model = torch.nn.Linear(1024, 1024)

    async def sync(self):
        me = raymesh.context()
        if me.rank == 0:
            await me.send(self.model.state_dict(), to=1)
        else:
            await me.recv(source=0, into=self.model.state_dict())

    def checksum(self):
        return self.model.weight.sum().item()


with raymesh.start() as mesh:
    workers = mesh.spawn(Worker, scale=2).result()
    print("before:", workers.call(Worker.checksum).result())
    workers.call(Worker.sync).result()
    print("after: ", workers.call(Worker.checksum).result())

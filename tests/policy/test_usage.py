from tests.policy.world import COMMAND, World


def test_gpu_hours_count_only_while_pods_hold_gpus():
    world = World(workers=2, gpusPerWorker=4, **COMMAND)
    world.settle()
    world.settle(100)  # with no node yet
    world.run()
    world.settle()
    world.settle(1800)
    world.edit(suspend=True)
    world.settle()
    for worker in list(world.workers):
        world.end(worker, 143)
    world.settle()
    world.settle(3600)
    assert (world.status.state, world.status.gpu_hours) == ("Suspended", 4)

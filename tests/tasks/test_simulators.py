import math

import numpy as np
import pytest
import torch

from diffusionlm.tasks import driving
from diffusionlm.tasks.chain import BLANK, PERMUTATIONS, draw_chains


def test_a_chain_follows_its_point_through_even_permutations():
    assert len({*map(tuple, PERMUTATIONS)}) == 60
    assert all(round(np.linalg.det(np.eye(5)[p])) == 1 for p in PERMUTATIONS)
    chains = draw_chains(np.random.default_rng(0), 4000)
    assert np.bincount(chains.lengths)[1:] == pytest.approx([500] * 8, abs=75)
    for links, points in zip(chains.links[::40], chains.points[::40], strict=True):
        place = np.eye(5)[points[0]]
        for link in links[links != BLANK]:
            place = place @ np.eye(5)[PERMUTATIONS[link]]
        assert place.argmax() == points[-1]


def test_without_any_one_link_the_end_is_uniform():
    assert all((np.bincount(column) == 12).all() for column in PERMUTATIONS.T)


def test_the_vehicle_follows_the_unicycle_equations():
    pose, action = (
        driving.draw_poses(np.random.default_rng(0), 3).double(),
        torch.tensor([[1, 2], [-1, 0], [0.3, -0.5]]).double(),
    )
    speed, rate, (x, y, heading) = 0.6 * action[:, 0].tanh(), math.pi / 2 * action[:, 1].tanh(), pose.T
    angles = heading + rate * (torch.arange(1000)[:, None] + 0.5) / 1000
    expected = torch.stack([x + speed * angles.cos().mean(0), y + speed * angles.sin().mean(0), heading + rate], 1)
    torch.testing.assert_close(driving.drive(pose, action), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("observe", [driving.state_vector, driving.camera_views])
def test_the_simulator_matches_finite_differences(observe):
    def drive(pose, actions):
        for action in actions:
            pose = driving.drive(pose, action)
        return driving.parking_loss(pose, torch.tensor([0, 3])), observe(pose)

    actions = torch.tensor([[[1, 2], [-1, 0]], [[0.3, -0.5], [0, 0]]], dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(
        drive, (driving.draw_poses(np.random.default_rng(0), 2).double().requires_grad_(), actions)
    )


def test_no_pose_beats_the_blind_loss_and_none_parks_in_two_bays():
    poses = torch.cartesian_prod(*[torch.linspace(-1.2, 1.2, 25)] * 2, torch.linspace(-3, 3, 13))
    goals = torch.arange(5)[:, None].expand(5, len(poses))
    assert torch.stack([driving.parking_loss(poses, g) for g in goals]).mean(0).min() == pytest.approx(
        driving.BLIND_LOSS
    )
    assert torch.stack([driving.is_parked(poses, g) for g in goals]).sum(0).max() == 1


def test_a_post_shows_in_the_camera_that_faces_it_and_grows_as_it_nears():
    blue = driving.camera_views(torch.tensor([[0, 0, -math.pi / 2], [0.8, 0, -math.pi / 2]])).view(2, 6, 3, 4, 8)
    blue = (blue[:, :, 2] - blue[:, :, 1]).sum((2, 3))  # the bay at (1, 0), which is on the left
    assert blue.argmax(1).tolist() == [1, 1] and blue[1, 1] > blue[0, 1]

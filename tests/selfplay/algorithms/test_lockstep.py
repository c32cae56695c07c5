"""A run of concurrent episodes."""

from small import make_train_config

from beamzero.selfplay.config import GameConfig
from beamzero.selfplay.records.game_log import read_games
from beamzero.selfplay.training import train


def test_a_run_of_concurrent_episodes_resumes_bit_for_bit_and_plays_each_number_once(tmp_path):
    game = GameConfig(games=1, exchanges=1, concurrent=2, tasks_per_anatomy=4)
    for name, episode_count in [("whole", 5), ("resumed", 2), ("resumed", 5)]:
        train(make_train_config(tmp_path / name, game=game, episodes=episode_count))
    whole, resumed = ([episode for _, episode in read_games(tmp_path / name)] for name in ("whole", "resumed"))
    assert whole == resumed and [episode.number for episode in whole] == [0, 1, 2, 3, 4]
    assert len({episode.task.patient for episode in whole[:4]}) == 1 and whole[4].task.patient != whole[0].task.patient

"""For mypy, in strict mode, where an ignore that is not needed is an error."""

from typing import assert_type

from rollyard import Attempt, Result, Session, SessionFactory, run_agent


class Game(Session):
    def setup(self) -> None: ...

    async def run(self) -> float:
        return 1

    async def close(self) -> None: ...


class Typed(SessionFactory[Game]):
    def create(self, attempt: Attempt) -> Game:
        return Game()


class Bare(SessionFactory):
    def create(self, attempt: Attempt) -> Game:
        return Game()


class Wrong(SessionFactory[Game]):
    def create(self, attempt: Attempt) -> Session:  # type: ignore[override]
        return Game()


async def solve(attempt: Attempt) -> Result:
    return Result()


def check(attempt: Attempt, typed: SessionFactory[Game], bare: SessionFactory) -> None:
    assert_type(typed.create(attempt), Game)
    assert_type(bare.create(attempt), Session)
    assert_type(Typed().create(attempt), Game)
    assert_type(Bare().create(attempt), Game)
    run_agent(Typed())
    run_agent(Bare())
    run_agent(solve)
    run_agent(lambda given: {"output": given.sample})
    run_agent(Game())  # type: ignore[arg-type]

"""A `verifiers` environment of two turns: the model is given a number, and then asked for it."""

import random
import re

import verifiers.v1 as vf

__all__ = ["RecallEnv", "RecallTaskset"]


class RecallData(vf.TaskData):
    number: str


class RecallTask(vf.Task[RecallData, vf.State, vf.TaskConfig]):
    @vf.reward
    async def recalled(self, trace: vf.Trace) -> float:
        return float(re.findall(r"\d+", trace.last_reply) == [self.data.number])


class RecallTaskset(vf.Taskset[RecallTask, vf.TasksetConfig]):
    def load(self):
        for number in map(str, random.Random(0).sample(range(100, 1000), 900)):
            prompt = f"My locker has the number {number}. Just say OK."
            yield RecallTask(RecallData(prompt=prompt, number=number), self.config.task)


class RecallEnvConfig(vf.EnvConfig):
    agent: vf.AgentConfig = vf.AgentConfig()


class RecallEnv(vf.Env[RecallEnvConfig]):
    async def run(self, task, agents):
        async with agents.agent.interaction(task) as chat:
            if not (await chat.turn()).terminated:
                await chat.turn("Which number has my locker?")

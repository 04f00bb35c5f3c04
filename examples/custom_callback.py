"""A callback of your own: it ends training once a moving average of the loss is below a target.

Run it in this folder:
    safetrain model=minilm data=demo 'callbacks=[{_target_:custom_callback.StopAtLoss,target:0.5}]'
"""

import safetrain


class StopAtLoss(safetrain.Callback):
    def __init__(self, target, momentum=0.9):
        self.target = target
        self.momentum = momentum
        self.average = None

    def on_step_end(self, run, result):
        before = result.loss if self.average is None else self.average
        self.average = self.momentum * before + (1 - self.momentum) * result.loss
        if self.average < self.target:
            run.request_stop()

    def on_train_end(self, run):
        run.say(f"the average loss was {self.average:.6f} at step {run.step}")

    # These two carry the average across a resume.

    def state_dict(self):
        return {"average": self.average}

    def load_state_dict(self, state):
        self.average = state["average"]

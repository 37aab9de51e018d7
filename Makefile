PYTHON ?= python3
PYTHON312 ?= python3.12
BIN := .venv/bin
# What reads our exports back. RLlib's own extra would hold gymnasium back, so its imports are named.
JUDGES := trl==1.20.0 datasets==5.2.0 lance-context==0.6.7 atif==1.8.0 ray==2.61.0 dm_tree lz4 ormsgpack scipy tensorboardX
# verl, and what its trainer imports that .venv/heavy lacks or has too new.
VERL := verl==0.9.1 TransferQueue==0.1.11 transformers==5.9.0 tokenizers==0.22.2 huggingface_hub==1.33.0 kernels==0.12.3 \
	tensordict==0.10.0 pyvers==0.1.0 importlib_metadata==10.2.0 zipp==4.1.2 torchdata==0.11.0 peft==0.22.0 \
	hydra-core==1.3.8 omegaconf==2.3.1 antlr4-python3-runtime==4.9.3 codetiming==1.4.0 msgspec==0.23.0 pillow==13.0.0 \
	lazy-importer==0.1.0
SITE_PACKAGES := -c 'import site; print(site.getsitepackages()[0])'
# WITHOUT=long leaves the tests with that mark out of test-heavy and e2e.
LESS = $(if $(WITHOUT), and not $(WITHOUT))

.PHONY: agents demo harbor verl test test-heavy e2e bench bench-episodes bench-gateway bench-scale lint

.venv/base: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit("Rollyard needs Python 3.11 or newer: make PYTHON=python3.11" if sys.version_info < (3, 11) else 0)'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable .
	touch $@

.venv/dev: .venv/base
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@# Its rollout managers, which the tests drive, need neither its other dependencies nor Python 3.12.
	$(BIN)/python -m pip install --quiet --no-deps --ignore-requires-python agentlightning==1.0.2 httpx-retries==0.6.0
	touch $@

.venv/heavy: .venv/dev
	scripts/install_torch.sh
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[model,tokens,trl,lance]' $(JUDGES)
	$(BIN)/python -m pip install --quiet --no-deps gguf==0.19.0
	@# Without gradio, which is large and serves only its web page.
	$(BIN)/python -m pip install --quiet --no-deps openenv==0.10.0
	$(BIN)/python -m pip install --quiet --constraint constraints.txt fastmcp==3.4.16 tomli==2.5.0 tomli-w==1.2.0
	@# vLLM's HTTP front end is one program in its wheel. The two packages are for our stand-in for its engine core.
	$(BIN)/python scripts/extract_vllm_front_end.py 0.35.0 .venv/vllm-rs
	$(BIN)/python -m pip install --quiet pyzmq==27.3.0 msgpack==1.2.4
	touch $@

# Harbor has an environment of its own, since it needs Python 3.12 and its dependencies conflict with OpenEnv's.
.venv/harbor/installed: pyproject.toml
	$(PYTHON312) -m venv .venv/harbor
	.venv/harbor/bin/python -m pip install --quiet --editable '.[harbor]' harbor==0.26.0 litellm==1.115.1
	touch $@

harbor: .venv/harbor/installed

# verl has an environment of its own, since it needs an older transformers. That finds torch and the rest in .venv.
.venv/verl/installed: .venv/heavy
	$(BIN)/python -m venv --clear --without-pip .venv/verl
	echo "import site; site.addsitedir('$$($(BIN)/python $(SITE_PACKAGES))')" \
		> "$$(.venv/verl/bin/python $(SITE_PACKAGES))/heavy.pth"
	.venv/verl/bin/python -m pip install --quiet --no-deps --ignore-installed $(VERL)
	touch $@

verl: .venv/verl/installed

# Installs the agents of examples/harnesses, or those that AGENTS names, with their commands in .venv/agents/bin.
agents:
	PYTHON=$(PYTHON) examples/harnesses/install.sh .venv/agents $(AGENTS)

# Collects rollouts of the math example from a small model on the CPU.
demo: .venv/base
	scripts/demo.sh

test: .venv/dev
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile -m 'not e2e and not heavy'

# The tests that need torch, a downloaded model, helm, or a long time.
test-heavy: .venv/heavy
	$(BIN)/pytest -m 'heavy and not e2e$(LESS)' $(ARGS)

# Installs the chart into a namespace of its own. Build the images first: see docs/architecture.md.
e2e: .venv/dev
	@test -n "$(CONTEXT)" || { echo "Name the kube context to test on: make e2e CONTEXT=minikube" >&2; exit 2; }
	ROLLYARD_E2E_CONTEXT="$(CONTEXT)" ROLLYARD_E2E_VALUES="$(VALUES)" $(BIN)/pytest -m 'e2e$(LESS)' tests/e2e

# Needs the test cluster: see docs/benchmarks.md.
bench: .venv/base
	$(BIN)/python -m benchmarks.rollouts $(ARGS)

bench-episodes: .venv/dev
	$(BIN)/python -m benchmarks.episodes $(ARGS)

bench-gateway: .venv/base
	$(BIN)/python -m benchmarks.gateway $(ARGS)

bench-scale: .venv/base
	$(BIN)/python -m benchmarks.scale $(ARGS)

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	git grep -lE '^#!.*(ba)?sh$$' | xargs $(BIN)/shellcheck

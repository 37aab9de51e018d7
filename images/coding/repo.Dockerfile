# One coding task's image: its repository, committed with the bug. Build it from examples/coding/repos/NAME.
FROM localhost/rollyard/coding:dev
COPY --chown=10001:10001 . /repo
RUN git init --quiet --initial-branch=main \
    && echo __pycache__ >>.git/info/exclude \
    && git add --all \
    && git -c user.name=agent -c user.email=agent@localhost commit --quiet --message "Initial commit"

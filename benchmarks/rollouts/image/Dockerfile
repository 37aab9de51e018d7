# The one image that every contender's pods run. The platform image has Python with bytecode, and Rollyard for Session.
FROM localhost/rollyard/platform:dev
WORKDIR /app
COPY *.py ./
